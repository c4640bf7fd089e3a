"""The learned tokens of all blocks, and the pruning mask that they share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mpcache.backbones.training_mode import TuningDropout
from mpcache.tuning.tuning import Foldable

SEGMENTS = 16  # equal stretches of a token's width
DROPOUT = 0.1


class VisualPrompts(Foldable):
    mask: Tensor  # [prompts, segments]; 0 where pruned

    def __init__(self, length: int, widths: Sequence[int], patch_values: int) -> None:
        super().__init__()
        self.length, self.depth = length, len(widths) if length else 0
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
