"""Moment Probing (Gao et al., ICCV 2023): a linear probe that also reads the tokens' second moments.

Tokens are projected, split into groups, normalised and centred. Each group's cross-covariance with the
next is scaled to unit columns, and two strided convolutions shrink these matrices to a vector. The logits
are the mean of one classifier on that vector and one on the summary.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.errors import MpcacheError, require_choice
from mpcache.features import Features
from mpcache.heads.head import Head, zero_classifier
from mpcache.heads.strided_conv import StridedConv
from mpcache.specs import TASKS, FeatureShape

CENTRED_AXES = {"tokens": (2,), "scalar": (2, 3)}
SMALLEST_NORM = 1e-12


class MomentProbe(Head):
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
        super().__init__()
        require_choice("centring", centring, CENTRED_AXES)
        if shape.tokens < 2:
            raise MpcacheError(
                "The backbone gives one token an image, and one token has no covariance. "
                "Use --head linear, or extract with a larger --img-size or a smaller --pool."
            )
        self.options = {"centring": centring, "width": width, "groups": groups}
        self.projection = nn.Linear(shape.token_width, width)
        self.norm = nn.LayerNorm(width // groups)
        self.conv1, self.conv2 = StridedConv(groups - 1), StridedConv(groups - 1)
        side = StridedConv.output_side(StridedConv.output_side(width // groups))
        self.first_order = zero_classifier(shape.summary_width, classes)
        self.second_order = zero_classifier((groups - 1) * side * side, classes)

    def forward(self, features: Features) -> Tensor:
        projected = self.projection(features.tokens).float().unflatten(2, (self.options["groups"], -1))
        # Only the projection is large enough to repay 16 bits, and the fused norm needs the precision.
        device = projected.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            groups = self.norm(projected.transpose(1, 2))  # [batch, groups, tokens, group width]
            groups = groups - groups.mean(CENTRED_AXES[self.options["centring"]], keepdim=True)
            moments = self.conv2(F.gelu(self.conv1(_unit_cross_moments(groups, self.training))))
            return (self.first_order(features.summary) + self.second_order(moments.flatten(1))) / 2

    @torch.no_grad()
    def mix_in(self, linear: nn.Linear, share: float) -> None:
        """Become (1 - share) times this head plus `share` times a linear probe, which is still plain MP."""
        for name in ("weight", "bias"):
            getattr(self.second_order, name).mul_(1 - share)
            getattr(self.first_order, name).mul_(1 - share).add_(getattr(linear, name), alpha=2 * share)


def _unit_cross_moments(groups: Tensor, training: bool) -> Tensor:
    """[batch, groups, tokens, g] → [batch, groups - 1, g, g], with columns of unit length."""
    left, right = groups[:, :-1], groups[:, 1:]
    tokens, width = groups.shape[2:]
    if not training or tokens >= width:
        moments = left.transpose(2, 3) @ right
        norms = moments.square().sum(2, keepdim=True).clamp_min((SMALLEST_NORM * tokens) ** 2).sqrt()
        return moments / norms
    # The fused normalisation. Column j of LᵀR has the squared length rⱼᵀ(LLᵀ)rⱼ, so with few tokens it is
    # cheaper to scale R beforehand, and neither pass touches the g by g matrices.
    left, right = left.contiguous(), right.contiguous()
    squared_norms = (right * (left @ left.transpose(2, 3) @ right)).sum(2, keepdim=True)
    return left.transpose(2, 3) @ (right * squared_norms.clamp_min((SMALLEST_NORM * tokens) ** 2).rsqrt())
