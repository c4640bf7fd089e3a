"""Moment Probing (Gao et al., ICCV 2023): the mean of MHC³'s logits and a linear probe's."""

import torch
from torch import Tensor, nn

from mpcache.features import Features
from mpcache.heads.layers import full_precision, standardiser, zero_classifier
from mpcache.heads.mhc3 import Mhc3
from mpcache.specs import TASK_NAMES, FeatureShape


class MomentProbe(Mhc3):
    tasks = TASK_NAMES
    can_mix_in_linear = True

    def __init__(
        self,
        shape: FeatureShape,
        classes: int,
        *,
        centring: str = "tokens",
        width: int = 512,
        groups: int = 4,
        batch_norm: bool = False,
    ) -> None:
        super().__init__(shape, classes, centring=centring, width=width, groups=groups)
        self.options["batch_norm"] = batch_norm
        self.summary_norm = standardiser(shape.summary_width, batch_norm)
        self.first_order = zero_classifier(shape.summary_width, classes)

    def forward(self, features: Features) -> Tensor:
        of_moments = super().forward(features)
        with full_precision(of_moments):
            return (self.first_order(self.summary_norm(features.summary)) + of_moments) / 2

    @property
    def mixes_in_linear(self) -> bool:
        return not self.options["batch_norm"]  # a linear probe reads the summary as it is

    @torch.no_grad()
    def mix_in(self, linear: nn.Linear, share: float) -> None:
        for name in ("weight", "bias"):
            getattr(self.second_order, name).mul_(1 - share)
            getattr(self.first_order, name).mul_(1 - share).add_(getattr(linear, name), alpha=2 * share)
