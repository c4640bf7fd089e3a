"""Prompts in a Swin Transformer.

A block copies its prompts into every window, unshifted, and averages the copies' outputs. The position
bias and the shift mask concern pairs of patches only. Patch merging reads a prompt as four equal patches.
"""

from typing import Any

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import PatchMerging, window_partition, window_reverse
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mpcache.tuning.prompts.attention import AttentionPrompting, PromptedAttention, split_heads
from mpcache.tuning.prompts.visual import VisualPrompts


class PromptedSwin(nn.Module):
    """Wraps a timm Swin to add prompts. Its summary is the mean of prompts and patches."""

    def __init__(self, swin: Any, prompts: VisualPrompts, prompting: AttentionPrompting) -> None:
        super().__init__()
        self.prompts, self.swin = prompts, swin
        self.num_prefix_tokens = prompts.length
        for stage in swin.layers:
            stage.blocks = nn.ModuleList(_Block(block, prompting, prompts.length) for block in stage.blocks)

    def forward_features(self, pixels: Tensor) -> Tensor:
        patches = self.swin.patch_embed(pixels)  # [batch, rows, columns, width]
        prompts, index = patches[:, 0, :0], 0
        for stage in self.swin.layers:
            if isinstance(merging := stage.downsample, PatchMerging):
                patches = merging(patches)
                is_replaced = index < self.prompts.depth or not self.prompts.length
                prompts = patches[:, 0, :0] if is_replaced else merging(_as_cells(prompts))[:, 0]
            for block in stage.blocks:
                if index < self.prompts.depth:
                    prompts = self.prompts(index, patches.shape[0])
                if stage.grad_checkpointing:
                    prompts, patches = checkpoint(block, prompts, patches, use_reentrant=False)
                else:
                    prompts, patches = block(prompts, patches)
                index += 1
        return self.swin.norm(torch.cat([prompts, patches.flatten(1, 2)], dim=1))

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        return self.swin.forward_head(tokens.unsqueeze(1), pre_logits=pre_logits)


def _as_cells(prompts: Tensor) -> Tensor:
    """A map of two rows, in which each prompt fills one 2 by 2 cell."""
    return prompts[:, None, :, None].expand(-1, 2, -1, 2, -1).flatten(2, 3)


class _Block(nn.Module):
    def __init__(self, frozen: Any, prompting: AttentionPrompting, visual: int) -> None:
        super().__init__()
        self.frozen, self.visual, heads = frozen, visual, frozen.attn.num_heads
        head_width = frozen.attn.qkv.out_features // (3 * heads)
        self.prompts = PromptedAttention(prompting, heads, head_width, visual + frozen.window_area)

    def forward(self, prompts: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        frozen, grid = self.frozen, patches.shape[1:3]
        tokens = torch.cat([prompts, patches.flatten(1, 2)], dim=1)
        tokens = tokens + frozen.drop_path1(self._attend(frozen.norm1(tokens), *grid))
        tokens = tokens + frozen.drop_path2(frozen.mlp(frozen.norm2(tokens)))
        return tokens[:, : self.visual], tokens[:, self.visual :].unflatten(1, grid)

    def _attend(self, tokens: Tensor, rows: int, columns: int) -> Tensor:
        frozen, attention, window = self.frozen, self.frozen.attn, self.frozen.window_size
        batch, _, width = tokens.shape
        patches = tokens[:, self.visual :].unflatten(1, (rows, columns))
        patches = patches.roll([-shift for shift in frozen.shift_size], (1, 2))
        patches = F.pad(patches, (0, 0, 0, -columns % window[1], 0, -rows % window[0]))
        count = patches.shape[1] * patches.shape[2] // frozen.window_area
        windows = window_partition(patches, window).view(batch, count, frozen.window_area, width)
        windows = torch.cat([tokens[:, None, : self.visual].expand(-1, count, -1, -1), windows], dim=2)

        bias = attention.relative_position_bias_table[attention.relative_position_index].permute(2, 0, 1)
        shift_mask = frozen.get_attn_mask(patches) if frozen.dynamic_mask else frozen.attn_mask
        bias = bias[None] if shift_mask is None else (bias + shift_mask[:, None]).repeat(batch, 1, 1, 1)
        bias = F.pad(bias, (self.visual, 0, self.visual, 0))
        attended = self.prompts(*split_heads(attention.qkv(windows.flatten(0, 1)), attention.num_heads), bias)
        windows = attention.proj(attended.transpose(1, 2).flatten(2))

        prompts = windows[:, : self.visual].unflatten(0, (batch, count)).mean(1)
        patches = window_reverse(
            windows[:, self.visual :].reshape(-1, *window, width), window, *patches.shape[1:3]
        )
        patches = patches[:, :rows, :columns].roll(frozen.shift_size, (1, 2))
        return torch.cat([prompts, patches.flatten(1, 2)], dim=1)
