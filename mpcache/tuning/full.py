"""Full fine-tuning."""

from dataclasses import dataclass

from torch import nn

from mpcache.backbones.backbone import Backbone
from mpcache.tuning.families import feature_parameters
from mpcache.tuning.tuning import Start, Tuning


@dataclass(frozen=True, kw_only=True)
class Full(Tuning):
    takes_text = True
    learning_rate = 3e-5

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for parameter in feature_parameters(backbone.model).values():
            parameter.requires_grad_()
        return backbone
