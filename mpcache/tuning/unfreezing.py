"""Tunings that train some or all of the backbone's own parameters."""

from dataclasses import dataclass

import torch
from timm.models import group_parameters
from torch import nn

from mpcache.backbones.backbone import Backbone
from mpcache.errors import MpcacheError
from mpcache.tuning.tuning import Start, Tuning, feature_parameters


@dataclass(frozen=True, kw_only=True)
class Bias(Tuning):
    """Only the biases train, those of the norms and the patch embedding too."""

    learning_rate = 1e-3

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for name, parameter in feature_parameters(backbone.model).items():
            parameter.requires_grad_(name.endswith("bias"))
        return backbone


@dataclass(frozen=True, kw_only=True)
class Partial(Tuning):
    """Partial fine-tuning: trains the last blocks and whatever follows them."""

    learning_rate = 1e-4

    depth: int = 1

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        model = backbone.model
        # timm puts what is in no block into a last group. This parameter makes sure that there is one.
        model.after_all_blocks = nn.Parameter(torch.zeros(()))
        _stem, *blocks, rest = group_parameters(model, model.group_matcher(coarse=False)).values()
        del model.after_all_blocks
        if self.depth > len(blocks):
            raise MpcacheError(
                f"--depth is {self.depth}, and {backbone.spec.name} has {len(blocks)} blocks to tune. "
                "To train everything, use --tune full."
            )
        chosen = set(rest).union(*blocks[-self.depth :])
        for name, parameter in feature_parameters(model).items():
            parameter.requires_grad_(name in chosen)
        return backbone


@dataclass(frozen=True, kw_only=True)
class Full(Tuning):
    """Full fine-tuning."""

    takes_text = True
    learning_rate = 3e-5

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for parameter in feature_parameters(backbone.model).values():
            parameter.requires_grad_()
        return backbone
