"""Tunings that scale and shift features."""

from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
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

LAYERS = (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.GroupNorm)
RESNET_LAYERS = (nn.BatchNorm2d, nn.GroupNorm)  # a norm follows each of its convolutions
CHANNELS_FIRST = (nn.Conv2d, nn.GroupNorm, nn.BatchNorm2d, LayerNorm2d)


@dataclass(frozen=True, kw_only=True)
class Ssf(Tuning):
    """SSF (Lian et al., NeurIPS 2022): a scale and shift per channel, after every linear layer and norm."""

    families = (*WITH_MLP, RESNET)
    learning_rate = 1.5e-3

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        model = backbone.model
        kinds = RESNET_LAYERS if find_family(model) == RESNET else LAYERS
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
