"""Tunings that train some or all of the backbone's own parameters, or a side network's."""

from dataclasses import dataclass

import timm
import torch
from timm.models import group_parameters
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import RANDOM_WEIGHTS, BackboneConfig
from mpcache.errors import MpcacheError
from mpcache.features import Features
from mpcache.specs import size_text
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


@dataclass(frozen=True, kw_only=True)
class Sidetune(Tuning):
    """Side-tuning (Zhang et al., ECCV 2020): the summary is blended with a small, trained network's."""

    families_from_block = ()  # the side network reads the images
    learning_rate = 1e-4

    side_backbone: str = "resnet18.a1_in1k"

    def __post_init__(self) -> None:
        # A run stores the side network's weights but only the name of its architecture.
        if not timm.is_model(self.side_backbone):
            raise MpcacheError(
                f"--side-backbone takes a plain timm name, such as resnet18, not {self.side_backbone!r}."
            )

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        needs_no_weights = start is Start.STORED or backbone.spec.origin == "random"
        config = BackboneConfig(
            backbone=self.side_backbone,
            weights=RANDOM_WEIGHTS if needs_no_weights else None,
            img_size=size_text(backbone.spec.preprocessing.crop),
        )
        side = load_backbone(config)
        Full().apply(side, start)
        return Blended(backbone, side)


class Blended(nn.Module):
    def __init__(self, main: Backbone, side: Backbone) -> None:
        super().__init__()
        self.main = main
        self.side = side
        self.projection = nn.Linear(side.measure().summary_width, main.measure().summary_width, bias=False)
        self.blend = nn.Parameter(torch.zeros(1))

    def forward(self, images: Tensor) -> Features:
        summary, tokens = self.main(images)
        weight = self.blend.sigmoid()
        return Features(weight * summary + (1 - weight) * self.projection(self.side(images).summary), tokens)
