"""Tunings that learn prompts, for images and for text, and the ViT and Swin that take them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import PatchMerging, window_partition, window_reverse
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.prompts import (
    DROPOUT,
    AttentionPrompting,
    PromptedAttention,
    VisualPrompts,
    split_heads,
)
from mpcache.errors import MpcacheError
from mpcache.tuning.tuning import SWIN, VIT, Start, Tuning, find_family, find_sites

TEXT_ENCODERS = ("BERT", "RoBERTa")
MAE_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class VptDeep(Tuning):
    """Visual prompt tuning (Jia et al., ECCV 2022): learned tokens before each block, or only the first."""

    families = (VIT, SWIN)
    families_from_block = (VIT,)
    takes_text = True
    can_drop_tokens = False
    learning_rate = 1e-2
    is_deep: ClassVar[bool] = True

    prompts: int = 10
    read_out: str = "own"

    def attention_prompting(self) -> AttentionPrompting:
        return AttentionPrompting(length=0)

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        model = backbone.model
        is_vit = find_family(model) == VIT
        if self.read_out == "mae":
            if not is_vit:
                raise MpcacheError(f"--read-out mae is for a ViT, and {backbone.spec.name} is not one.")
            _use_mae_read_out(model)
        if backbone.spec.reads_text:
            model.add_prompts(self.prompts, self.is_deep, self.attention_prompting())
            return backbone
        widths = [site.width for site in find_sites(model)]
        patch = getattr(model.patch_embed, "patch_size", (16, 16))
        prompts = VisualPrompts(self.prompts, widths if self.is_deep else widths[:1], 3 * patch[0] * patch[1])
        backbone.model = (PromptedVit if is_vit else PromptedSwin)(model, prompts, self.attention_prompting())
        return backbone


@dataclass(frozen=True, kw_only=True)
class VptShallow(VptDeep):
    is_deep = False

    prompts: int = 50


@dataclass(frozen=True, kw_only=True)
class E2vpt(VptDeep):
    """E²VPT (Han et al., ICCV 2023): VPT-deep with key-value prompts in every attention."""

    kv_prompts: int = 5
    kv_strategy: str = "D"
    kv_separate: bool = False
    kv_place: str = "before"
    kv_init: str = "he"

    def attention_prompting(self) -> AttentionPrompting:
        return AttentionPrompting(
            length=self.kv_prompts,
            strategy=self.kv_strategy,
            separate=self.kv_separate,
            place=self.kv_place,
            initialisation=self.kv_init,
        )


@dataclass(frozen=True, kw_only=True)
class PromptTuning(VptShallow):
    """Prompt tuning (Lester et al., 2021): learned tokens in the input alone."""

    families = TEXT_ENCODERS

    prompts: int = 20


@dataclass(frozen=True, kw_only=True)
class PTuningV2(Tuning):
    """P-Tuning v2 (Liu et al., 2022): separate prefixes for the keys and the values of every attention."""

    families = TEXT_ENCODERS
    takes_text = True
    learning_rate = 1e-2

    kv_prompts: int = 20

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        prompting = AttentionPrompting(length=self.kv_prompts, separate=True, dropout=DROPOUT)
        backbone.model.add_prompts(0, False, prompting)
        return backbone


class PromptedVit(nn.Module):
    """Wraps a timm ViT to add prompts. Mean pooling includes them; the patch tokens leave them out."""

    def __init__(self, vit: Any, prompts: VisualPrompts, prompting: AttentionPrompting) -> None:
        super().__init__()
        self.prompts = prompts
        self.vit = vit
        self.num_prefix_tokens = vit.num_prefix_tokens + prompts.length
        tokens = self.num_prefix_tokens + vit.patch_embed.num_patches
        for index, block in enumerate(list(vit.blocks)):
            if prompting.length:
                block.attn = _Attention(block.attn, prompting, tokens)
            if index < prompts.depth:
                vit.blocks[index] = _VitBlock(block, prompts, index, vit.num_prefix_tokens)

    def forward_features(self, pixels: Tensor) -> Tensor:
        return self.vit.forward_features(pixels)

    def forward_head(self, tokens: Tensor, pre_logits: bool) -> Tensor:
        return self.vit.forward_head(tokens, pre_logits=pre_logits)


def _use_mae_read_out(vit: Any) -> None:
    """Make the summary the mean of the non-prefix tokens, then a plain LayerNorm, not the pretrained one."""
    vit.global_pool = "avg"
    vit.attn_pool = None
    vit.norm = nn.Identity()
    vit.fc_norm = nn.LayerNorm(vit.embed_dim, eps=MAE_EPS, elementwise_affine=False)


class _VitBlock(nn.Module):
    def __init__(self, block: nn.Module, prompts: VisualPrompts, index: int, prefix: int) -> None:
        super().__init__()
        self.block = block
        self.prompts = prompts
        self.index = index
        self.prefix = prefix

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


class PromptedSwin(nn.Module):
    """Wraps a timm Swin to add prompts. Its summary is the mean of prompts and patches.

    A block copies its prompts into every window, unshifted, and averages the copies' outputs. The position
    bias and the shift mask concern pairs of patches only. Patch merging reads a prompt as four equal patches.
    """

    def __init__(self, swin: Any, prompts: VisualPrompts, prompting: AttentionPrompting) -> None:
        super().__init__()
        self.prompts = prompts
        self.swin = swin
        self.num_prefix_tokens = prompts.length
        for stage in swin.layers:
            blocks = [_SwinBlock(block, prompting, prompts.length) for block in stage.blocks]
            stage.blocks = nn.ModuleList(blocks)

    def forward_features(self, pixels: Tensor) -> Tensor:
        patches = self.swin.patch_embed(pixels)  # [batch, rows, columns, width]
        prompts = patches[:, 0, :0]
        index = 0
        for stage in self.swin.layers:
            merging = stage.downsample
            if isinstance(merging, PatchMerging):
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


class _SwinBlock(nn.Module):
    def __init__(self, frozen: Any, prompting: AttentionPrompting, visual: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.visual = visual
        heads = frozen.attn.num_heads
        head_width = frozen.attn.qkv.out_features // (3 * heads)
        self.prompts = PromptedAttention(prompting, heads, head_width, visual + frozen.window_area)

    def forward(self, prompts: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
        frozen = self.frozen
        grid = patches.shape[1:3]
        tokens = torch.cat([prompts, patches.flatten(1, 2)], dim=1)
        tokens = tokens + frozen.drop_path1(self._attend(frozen.norm1(tokens), *grid))
        tokens = tokens + frozen.drop_path2(frozen.mlp(frozen.norm2(tokens)))
        return tokens[:, : self.visual], tokens[:, self.visual :].unflatten(1, grid)

    def _attend(self, tokens: Tensor, rows: int, columns: int) -> Tensor:
        frozen = self.frozen
        attention = self.frozen.attn
        window = self.frozen.window_size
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
        windows = windows[:, self.visual :].reshape(-1, *window, width)
        patches = window_reverse(windows, window, *patches.shape[1:3])
        patches = patches[:, :rows, :columns].roll(frozen.shift_size, (1, 2))
        return torch.cat([prompts, patches.flatten(1, 2)], dim=1)
