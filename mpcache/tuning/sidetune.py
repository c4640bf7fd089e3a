"""Side-tuning (Zhang et al., ECCV 2020): the summary is blended with a small network's, which trains."""

from dataclasses import dataclass

import timm
import torch
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import RANDOM_WEIGHTS, BackboneConfig
from mpcache.errors import MpcacheError
from mpcache.features import Features
from mpcache.specs import size_text
from mpcache.tuning.tuning import Start, Tuning
from mpcache.tuning.unfreezing import Full


@dataclass(frozen=True, kw_only=True)
class Sidetune(Tuning):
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
        share = self.blend.sigmoid()
        return Features(share * summary + (1 - share) * self.projection(self.side(images).summary), tokens)
