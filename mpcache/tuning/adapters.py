"""Tunings that add a narrow branch to a layer.

Adapters as in the VPT paper's baseline: each MLP's output f becomes f + Up(GELU(Down f)).

Only Up starts at zero. With both at zero, as in the VPT code, nothing but Up's bias would ever learn.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerScale
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone, TuningDropout
from mpcache.backbones.prompts import Foldable
from mpcache.tuning.tuning import (
    CONVNEXT,
    WITH_ATTENTION,
    WITH_MLP,
    PerToken,
    Site,
    Start,
    Tuning,
    find_family,
    find_sites,
)

REDUCTION = 8
SCALE = 0.1
DROPOUT = 0.1
MLP_BRANCH = ("norm2", "mlp", "ls2", "drop_path2")


@dataclass(frozen=True, kw_only=True)
class Adapter(Tuning):
    families = WITH_MLP
    learning_rate = 1e-3

    rank: int | None = None  # None: an eighth of each block's width

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for site in find_sites(backbone.model):
            site.block.mlp = Adapted(site, self.rank or max(1, site.width // REDUCTION))
        return backbone


class Adapted(nn.Module):
    def __init__(self, site: Site, rank: int) -> None:
        super().__init__()
        self.mlp = site.block.mlp
        self.down = PerToken(site.width, rank, site.channels_first)
        self.up = PerToken(rank, site.width, site.channels_first).zeroed()

    def forward(self, values: Tensor) -> Tensor:
        output = self.mlp(values)
        return output + self.up(F.gelu(self.down(output)))


@dataclass(frozen=True, kw_only=True)
class AdaptFormer(Tuning):
    """AdaptFormer (Chen et al., NeurIPS 2022): a branch beside each MLP, outside LayerScale and DropPath."""

    families = WITH_MLP
    learning_rate = 3e-3

    rank: int = 16

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        is_convnext = find_family(backbone.model) == CONVNEXT
        for block, width, channels_first in find_sites(backbone.model):
            if is_convnext:  # the whole block is one branch, so ours joins its shortcut
                block.shortcut = Beside(block.shortcut, width, self.rank, channels_first=True)
            else:
                block.mlp = Beside(_take_branch(block), width, self.rank, channels_first)
        return backbone


def _take_branch(block: Any) -> nn.Sequential:
    branch = nn.Sequential()
    if getattr(block, "gamma_2", None) is not None:  # EVA-02 and BEiT keep their LayerScale as a bare vector
        block.ls2 = LayerScale(len(block.gamma_2))
        block.ls2.gamma = block.gamma_2
        block.gamma_2 = nn.Parameter(torch.ones_like(block.gamma_2), False)
    for name in MLP_BRANCH:
        if hasattr(block, name):
            branch.append(getattr(block, name))
            setattr(block, name, nn.Identity())
    return branch


class Beside(nn.Module):
    def __init__(self, branch: nn.Module, width: int, rank: int, channels_first: bool) -> None:
        super().__init__()
        self.branch = branch
        self.dropout = TuningDropout(DROPOUT)
        self.down = PerToken(width, rank, channels_first)
        self.up = PerToken(rank, width, channels_first).zeroed()
        nn.init.zeros_(self.down.bias)

    def forward(self, stream: Tensor) -> Tensor:
        return self.branch(stream).add(self.up(self.dropout(self.down(stream).relu())), alpha=SCALE)


@dataclass(frozen=True, kw_only=True)
class Lora(Tuning):
    """LoRA (Hu et al., ICLR 2022) on the query and value projections: W + BA, so alpha equals the rank."""

    families = WITH_ATTENTION
    learning_rate = 1.5e-3

    rank: int = 8

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for site in find_sites(backbone.model):
            site.block.attn.qkv = LowRankUpdated(site.block.attn.qkv, self.rank)
        return backbone


class LowRankUpdated(Foldable):
    def __init__(self, qkv: nn.Linear, rank: int) -> None:
        super().__init__()
        self.qkv = qkv
        self.query_down, self.value_down = (nn.Linear(qkv.in_features, rank, bias=False) for _ in range(2))
        self.query_up, self.value_up = (nn.Linear(rank, qkv.out_features // 3, bias=False) for _ in range(2))
        nn.init.zeros_(self.query_up.weight)
        nn.init.zeros_(self.value_up.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).chunk(3, dim=-1)
        query = query + self.query_up(self.query_down(tokens))
        value = value + self.value_up(self.value_down(tokens))
        return torch.cat([query, key, value], dim=-1)

    def folded(self) -> nn.Module:
        query, _, value = self.qkv.weight.chunk(3)
        query.addmm_(self.query_up.weight, self.query_down.weight)
        value.addmm_(self.value_up.weight, self.value_down.weight)
        return self.qkv
