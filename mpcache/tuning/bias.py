"""Only the biases train, those of the norms and the patch embedding too."""

from dataclasses import dataclass

from torch import nn

from mpcache.backbones.backbone import Backbone
from mpcache.tuning.families import feature_parameters
from mpcache.tuning.tuning import Start, Tuning


@dataclass(frozen=True, kw_only=True)
class Bias(Tuning):
    learning_rate = 1e-3

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for name, parameter in feature_parameters(backbone.model).items():
            parameter.requires_grad_(name.endswith("bias"))
        return backbone
