"""SSF (Lian et al., NeurIPS 2022): a scale and shift per channel, after every linear layer and norm."""

from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.tuning.families import RESNET, WITH_MLP, family_of, feature_parameters
from mpcache.tuning.tuning import Foldable, Start, Tuning

LAYERS = (nn.Linear, nn.Conv2d, nn.LayerNorm, nn.GroupNorm)
RESNET_LAYERS = (nn.BatchNorm2d, nn.GroupNorm)  # a norm follows each of its convolutions
CHANNELS_FIRST = (nn.Conv2d, nn.GroupNorm, nn.BatchNorm2d, LayerNorm2d)


@dataclass(frozen=True, kw_only=True)
class Ssf(Tuning):
    families = (*WITH_MLP, RESNET)
    learning_rate = 1.5e-3

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        model = backbone.model
        kinds = RESNET_LAYERS if family_of(model) == RESNET else LAYERS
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
        weight, bias = self.layer.weight, self.layer.bias
        weight.mul_(self.scale.view(-1, *[1] * (weight.ndim - 1)))
        self.layer.bias = nn.Parameter(self.shift + (0 if bias is None else self.scale * bias), False)
        return self.layer
