"""Tunings that add small layers to a backbone: narrow branches, or a scale and a shift."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d, LayerScale
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone, TuningDropout
from mpcache.backbones.prompts import Foldable
from mpcache.tuning.tuning import (
    CONVNEXT,
    RESNET,
    WITH_ATTENTION,
    WITH_MLP,
    PerToken,
    Site,
    Start,
    Tuning,
    feature_parameters,
    find_family,
    find_sites,
)

ADAPTER_REDUCTION = 8
ADAPTFORMER_SCALE = 0.1
ADAPTFORMER_DROPOUT = 0.1
MLP_BRANCH = ("norm2", "mlp", "ls2", "drop_path2")
SSF_LAYERS = (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.GroupNorm)
SSF_RESNET_LAYERS = (nn.BatchNorm2d, nn.GroupNorm)  # a norm follows each of its convolutions
CHANNELS_FIRST = (nn.Conv2d, nn.GroupNorm, nn.BatchNorm2d, LayerNorm2d)


@dataclass(frozen=True, kw_only=True)
class Adapter(Tuning):
    """Adapters as in the VPT paper's baseline: each MLP's output f becomes f + Up(GELU(Down f)).

    Only Up starts at zero. With both at zero, as in the VPT code, nothing but Up's bias would ever learn.
    """

    families = WITH_MLP
    learning_rate = 1e-3

    rank: int | None = None  # None: an eighth of each block's width

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for site in find_sites(backbone.model):
            site.block.mlp = Adapted(site, self.rank or max(1, site.width // ADAPTER_REDUCTION))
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
        self.dropout = TuningDropout(ADAPTFORMER_DROPOUT)
        self.down = PerToken(width, rank, channels_first)
        self.up = PerToken(rank, width, channels_first).zeroed()
        nn.init.zeros_(self.down.bias)

    def forward(self, stream: Tensor) -> Tensor:
        output = self.branch(stream)
        hidden = self.dropout(self.down(stream).relu())
        return output.add(self.up(hidden), alpha=ADAPTFORMER_SCALE)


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


@dataclass(frozen=True, kw_only=True)
class Ssf(Tuning):
    """SSF (Lian et al., NeurIPS 2022): a scale and shift per channel, after every linear layer and norm."""

    families = (*WITH_MLP, RESNET)
    learning_rate = 1.5e-3

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        model = backbone.model
        kinds = SSF_RESNET_LAYERS if find_family(model) == RESNET else SSF_LAYERS
        parameters = feature_parameters(model)
        for name, layer in list(model.named_modules()):
            if isinstance(layer, kinds) and f"{name}.weight" in parameters:
                model.set_submodule(name, ScaledAndShifted(layer, 0.0 if start is Start.NEUTRAL else 0.02))
        return backbone


class ScaledAndShifted(Foldable):
    def __init__(self, layer: Any, spread: float) -> None:
        super().__init__()
        self.layer: Any = layer
        width = self.layer.weight.shape[0]
        self.scale = nn.Parameter(1 + spread * torch.randn(width))
        self.shift = nn.Parameter(spread * torch.randn(width))
        self.shape = (width, 1, 1) if isinstance(layer, CHANNELS_FIRST) else (width,)

    def forward(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.shift.view(self.shape), self.scale.view(self.shape), self.layer(values))

    def folded(self) -> nn.Module:
        weight = self.layer.weight
        bias = self.layer.bias
        weight.mul_(self.scale.view(-1, *[1] * (weight.ndim - 1)))
        self.layer.bias = nn.Parameter(self.shift + (0 if bias is None else self.scale * bias), False)
        return self.layer


@dataclass(frozen=True, kw_only=True)
class Psrp(Tuning):
    """PSRP, the partially shared recalibration of MP+ (Gao et al., ICCV 2023).

    Each token's MLP output f becomes (1 + U₁z)⊙f + U₂z, with z = ReLU(Du). u is the stream before the block's
    second norm. ConvNeXt has no such stream, and there the authors' code takes f itself.
    """

    families = WITH_MLP
    learning_rate = 3e-3

    rank: int = 16

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        family = find_family(backbone.model)
        for site in find_sites(backbone.model):
            norm = None
            if family != CONVNEXT:  # the norm moves inside, so that the un-normalised stream arrives
                norm = site.block.norm2
                site.block.norm2 = nn.Identity()
            site.block.mlp = added = Recalibrated(site, norm, self.rank)
            if family in WITH_ATTENTION:
                for layer in (added.down, added.scale, added.shift):
                    nn.init.trunc_normal_(layer.weight, std=0.02)
            if start is Start.NEUTRAL:
                added.scale.zeroed()
                added.shift.zeroed()
        return backbone


class Recalibrated(nn.Module):
    def __init__(self, site: Site, norm: nn.Module | None, rank: int) -> None:
        super().__init__()
        self.norm = norm
        self.mlp = site.block.mlp
        self.down = PerToken(site.width, rank, site.channels_first, bias=False)
        self.scale = PerToken(rank, site.width, site.channels_first, bias=False)
        self.shift = PerToken(rank, site.width, site.channels_first, bias=False)

    def forward(self, stream: Tensor) -> Tensor:
        output = self.mlp(stream if self.norm is None else self.norm(stream))
        hidden = self.down(output if self.norm is None else stream).relu()
        return torch.addcmul(output + self.shift(hidden), self.scale(hidden), output)
