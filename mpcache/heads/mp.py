"""Moment Probing (Gao et al., ICCV 2023): the mean of MHC³'s logits and a linear probe's."""

import torch
from torch import Tensor, nn

from mpcache.features import Features
from mpcache.heads.layers import full_precision, standardiser, zero_classifier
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

    @torch.no_grad()
    def mix_in(self, linear: nn.Linear, share: float) -> None:
        """Become (1 - share) times this head plus `share` times a linear probe, which is still plain MP."""
        for name in ("weight", "bias"):
            getattr(self.second_order, name).mul_(1 - share)
            getattr(self.first_order, name).mul_(1 - share).add_(getattr(linear, name), alpha=2 * share)


def takes_mix(model: nn.Module) -> bool:
    """A linear probe reads the summary as it is, so it cannot be added behind a BatchNorm."""
    return isinstance(model, MomentProbe) and not model.options["batch_norm"]
