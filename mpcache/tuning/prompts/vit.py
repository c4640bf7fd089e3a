"""Prompts in a ViT. They lie between its prefix tokens and the patches, and get no position embedding."""

from typing import Any

import torch
from torch import Tensor, nn

from mpcache.tuning.prompts.attention import AttentionPrompting, PromptedAttention, split_heads
from mpcache.tuning.prompts.visual import VisualPrompts

MAE_EPS = 1e-6


class PromptedVit(nn.Module):
    """Wraps a timm ViT to add prompts. Mean pooling includes them; the patch tokens leave them out."""

    def __init__(self, vit: Any, prompts: VisualPrompts, prompting: AttentionPrompting) -> None:
        super().__init__()
        self.prompts, self.vit = prompts, vit
        self.num_prefix_tokens = vit.num_prefix_tokens + prompts.length
        tokens = self.num_prefix_tokens + vit.patch_embed.num_patches
        for index, block in enumerate(list(vit.blocks)):
            if prompting.length:
                block.attn = _Attention(block.attn, prompting, tokens)
            if index < prompts.depth:
                vit.blocks[index] = _Block(block, prompts, index, vit.num_prefix_tokens)

    def forward_features(self, pixels: Tensor) -> Tensor:
        return self.vit.forward_features(pixels)

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        return self.vit.forward_head(tokens, pre_logits=pre_logits)


def use_mae_read_out(vit: Any) -> None:
    """Make the summary the mean of the non-prefix tokens, then a plain LayerNorm, not the pretrained one."""
    vit.global_pool, vit.attn_pool, vit.norm = "avg", None, nn.Identity()
    vit.fc_norm = nn.LayerNorm(vit.embed_dim, eps=MAE_EPS, elementwise_affine=False)


class _Block(nn.Module):
    def __init__(self, block: nn.Module, prompts: VisualPrompts, index: int, prefix: int) -> None:
        super().__init__()
        self.block, self.prompts, self.index, self.prefix = block, prompts, index, prefix

    def forward(self, tokens: Tensor) -> Tensor:
        first_patch = self.prefix + (self.prompts.length if self.index else 0)
        parts = [tokens[:, : self.prefix], self.prompts(self.index, tokens.shape[0]), tokens[:, first_patch:]]
        return self.block(torch.cat(parts, dim=1))


class _Attention(nn.Module):
    def __init__(self, frozen: Any, prompting: AttentionPrompting, tokens: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.prompts = PromptedAttention(prompting, frozen.num_heads, frozen.head_dim, tokens)

    def forward(self, tokens: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        frozen = self.frozen
        query, key, value = split_heads(frozen.qkv(tokens), frozen.num_heads)
        attended = self.prompts(frozen.q_norm(query), frozen.k_norm(key), value, attn_mask)
        attended = frozen.norm(attended.transpose(1, 2).flatten(2))
        if getattr(frozen, "gate", None) is not None:
            attended = attended * frozen.gate(tokens).sigmoid()
        return frozen.proj(attended)
