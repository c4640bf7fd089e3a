"""Learned prompts for any transformer: tokens, their pruning mask, and keys and values in attention.

The strategies of attention, with `;` stacking rows, `|` joining columns and s the root of a head's width:

    D  softmax(Q [P;K]ᵀ / s) [P;V]
    A  softmax(K [P;Q]ᵀ / s) [P;V]
    B  softmax([G|Q] [G|K]ᵀ / s) V
    C  softmax([G|Q] [H|[P;K]]ᵀ / s) [P;V]

G and H have a row for each position, so B and C fix the sequence's length. They only add a term to the
logits, which lets every strategy use the fused kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.backbones.backbone import TuningDropout

SEGMENTS = 16  # equal stretches of a token's width
DROPOUT = 0.1


class Foldable(nn.Module):
    """A module that has a cheaper equivalent for inference."""

    def folded(self) -> nn.Module:
        raise NotImplementedError


class VisualPrompts(Foldable):
    """The learned tokens of all blocks, and the pruning mask that they share."""

    mask: Tensor  # [prompts, segments]; 0 where pruned

    def __init__(self, length: int, widths: Sequence[int], patch_values: int) -> None:
        super().__init__()
        self.length = length
        self.depth = len(widths) if length else 0
        bound = math.sqrt(6 / (patch_values + widths[0]))
        self.tokens = nn.ParameterList(
            torch.empty(length, width).uniform_(-bound, bound) for width in widths[: self.depth]
        )
        self.dropout = TuningDropout(DROPOUT)
        self.register_buffer("mask", torch.ones(length, SEGMENTS))
        self.is_folded = False

    def forward(self, block: int, batch: int) -> Tensor:
        """Return a block's prompts [batch, prompts, width]. A batched mask gives per-image gradients."""
        tokens = self.tokens[block]
        if not self.is_folded:
            tokens = tokens * self._mask_for(tokens)
        return self.dropout(tokens.expand(batch, -1, -1))

    @torch.no_grad()
    def prune(self, mask: Tensor) -> None:
        """Apply a pruning mask. Pruned tokens stay in the sequence, as zeros."""
        self.mask.copy_(mask)
        for tokens in self.tokens:
            tokens.mul_(self._mask_for(tokens))

    def pruned_entries(self) -> int:
        return sum(int((self._mask_for(tokens) == 0).sum()) for tokens in self.tokens)

    def folded(self) -> nn.Module:
        self.prune(self.mask)
        self.is_folded = True
        return self

    def _mask_for(self, tokens: Tensor) -> Tensor:
        width = tokens.shape[1]
        return self.mask[..., torch.arange(width, device=tokens.device) * SEGMENTS // width]


@dataclass(frozen=True, kw_only=True)
class AttentionPrompting:
    length: int
    strategy: str = "D"
    separate: bool = False  # values get prompts of their own
    place: str = "before"
    initialisation: str = "he"
    dropout: float = 0.0


class PromptedAttention(nn.Module):
    def __init__(self, settings: AttentionPrompting, heads: int, head_width: int, tokens: int) -> None:
        """Create the prompts. Only strategies B and C use `tokens`, the length of the sequence."""
        super().__init__()
        self.settings = settings
        length = settings.length
        strategy = settings.strategy

        def prompt(is_used: bool, rows: int, columns: int) -> nn.Parameter | None:
            if not (length and is_used):
                return None
            values = torch.empty(heads, rows, columns)
            if settings.initialisation == "normal":
                return nn.Parameter(nn.init.trunc_normal_(values, std=0.02))
            bound = math.sqrt(6 / (rows * columns))
            return nn.Parameter(values.uniform_(-bound, bound))

        self.dropout = TuningDropout(settings.dropout) if settings.dropout else nn.Identity()
        self.keys = prompt(strategy != "B", length, head_width)
        self.values = prompt(strategy != "B" and settings.separate, length, head_width)
        self.query_features = prompt(strategy in ("B", "C"), tokens, length)
        self.key_features = prompt(strategy == "C", length + tokens, length)  # the prompts' rows come first

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """Attend with the prompts. The inputs and the result are [batch, heads, tokens, head width].

        `mask` is that of `scaled_dot_product_attention`, over the tokens alone. All may see the prompts.
        """
        length = self.settings.length
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf)
        if self.keys is not None:
            if self.settings.strategy == "A":
                query, key = key, query
            key = self._joined(self.keys, key)
            value = self._joined(self.keys if self.values is None else self.values, value)
            if mask is not None:
                mask = F.pad(mask, (length, 0) if self.settings.place == "before" else (0, length))
        if self.query_features is not None:
            key_features: Tensor = self.query_features
            if self.key_features is not None:
                prompt_rows = self.key_features[:, :length]
                key_features = self._joined(prompt_rows, self.key_features[None, :, length:])
            added = self.query_features @ key_features.transpose(-1, -2) / math.sqrt(query.shape[-1])
            mask = added if mask is None else mask + added
            if added.requires_grad and not query.requires_grad:
                # PyTorch 2.11's CUDA kernel keeps what its backward pass needs only if the queries, keys or
                # values take a gradient. In the first block, the mask may be the only input that does.
                query = query.detach().requires_grad_()
        mask = None if mask is None else mask.to(query.dtype)
        return F.scaled_dot_product_attention(query, key, value, mask)

    def _joined(self, prompts: Tensor, rows: Tensor) -> Tensor:
        parts = [self.dropout(prompts.to(rows.dtype).expand(rows.shape[0], -1, -1, -1)), rows]
        return torch.cat(parts if self.settings.place == "before" else parts[::-1], dim=2)


def split_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    """A joint projection [batch, tokens, 3 · width] → queries, keys and values."""
    return qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
