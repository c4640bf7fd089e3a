"""Moment Probing (Gao et al., ICCV 2023): the mean of MHC³'s logits and a linear probe's."""

import torch
from torch import Tensor, nn

from mpcache.features import Features
from mpcache.heads.head import full_precision, zero_classifier
from mpcache.heads.mhc3 import Mhc3
from mpcache.specs import TASKS, FeatureShape


class MomentProbe(Mhc3):
    tasks = TASKS

    def __init__(
        self,
        shape: FeatureShape,
        classes: int,
        *,
        centring: str = "tokens",
        width: int = 512,
        groups: int = 4,
    ) -> None:
        super().__init__(shape, classes, centring=centring, width=width, groups=groups)
        self.first_order = zero_classifier(shape.summary_width, classes)

    def forward(self, features: Features) -> Tensor:
        of_moments = super().forward(features)
        with full_precision(of_moments):
            return (self.first_order(features.summary) + of_moments) / 2

    @torch.no_grad()
    def mix_in(self, linear: nn.Linear, share: float) -> None:
        """Become (1 - share) times this head plus `share` times a linear probe, which is still plain MP."""
        for name in ("weight", "bias"):
            getattr(self.second_order, name).mul_(1 - share)
            getattr(self.first_order, name).mul_(1 - share).add_(getattr(linear, name), alpha=2 * share)
