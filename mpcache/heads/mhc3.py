"""MHC³, the second-order half of Moment Probing (Gao et al., ICCV 2023).

Tokens are projected, split into groups, normalised and centred. Each group's cross-covariance with the
next is scaled to unit columns, and two strided convolutions shrink these matrices to a vector.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.config.choices import CENTRINGS
from mpcache.errors import MpcacheError, require_between, require_choice
from mpcache.features import Features
from mpcache.heads.head import Head
from mpcache.heads.layers import full_precision, require_covariance, zero_classifier
from mpcache.heads.strided_conv import StridedConv
from mpcache.specs import FeatureShape

CENTRED_AXES = {"tokens": (2,), "scalar": (2, 3)}
SMALLEST_NORM = 1e-12
NARROWEST_GROUP = 7  # leaves one value after both convolutions
MAX_WIDTH, MAX_GROUPS = 4096, 64


class Mhc3(Head):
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
        require_choice("centring", centring, CENTRINGS)
        require_covariance(shape)
        require_between(2, MAX_GROUPS, groups=groups)
        require_between(NARROWEST_GROUP * groups, MAX_WIDTH, width=width)
        if width % groups:
            raise MpcacheError(f"--width ({width}) must be a multiple of --groups ({groups}).")
        self.options = {"centring": centring, "width": width, "groups": groups}
        self.projection = nn.Linear(shape.token_width, width)
        self.norm = nn.LayerNorm(width // groups)
        self.conv1, self.conv2 = StridedConv(groups - 1), StridedConv(groups - 1)
        side = StridedConv.output_side(StridedConv.output_side(width // groups))
        self.second_order = zero_classifier((groups - 1) * side * side, classes)

    def forward(self, features: Features) -> Tensor:
        projected = self.projection(features.tokens).float().unflatten(2, (self.options["groups"], -1))
        # Only the projection is large enough to repay 16 bits, and the fused norm needs the precision.
        with full_precision(projected):
            groups = self.norm(projected.transpose(1, 2))  # [batch, groups, tokens, group width]
            groups = groups - groups.mean(CENTRED_AXES[self.options["centring"]], keepdim=True)
            moments = self.conv2(F.gelu(self.conv1(_unit_cross_moments(groups, self.training))))
            return self.second_order(moments.flatten(1))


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
