"""Moment Probing and its second-order half, MHC³."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

from mpcache.config.inputs import CENTRINGS
from mpcache.errors import MpcacheError, require_between, require_choice
from mpcache.features import Features
from mpcache.heads.head import Head
from mpcache.heads.layers import full_precision, require_covariance, standardiser, zero_classifier
from mpcache.specs import TASK_NAMES, FeatureShape

CENTRED_AXES = {"tokens": (2,), "scalar": (2, 3)}
SMALLEST_NORM = 1e-12
NARROWEST_GROUP = 7  # leaves one value after both convolutions
MAX_WIDTH = 4096
MAX_GROUPS = 64
START_ON_AXES = 0.25


class StridedConv(nn.Conv2d):
    """A 3 by 3 convolution of stride 2, with a faster backward pass on the CPU.

    With so few channels, the library's gradient for the input takes six times as long as the forward pass.
    But the four pixels of each 2 by 2 cell of that gradient depend on just a 2 by 2 patch of the output's
    gradient, so all of it is one small matrix product and an interleave.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, kernel_size=3, stride=2, bias=False)

    @staticmethod
    def output_side(side: int) -> int:
        return (side - 1) // 2

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.device.type == "cpu":
            return _CpuConvolution.apply(input, self.weight)
        return super().forward(input)


class _CpuConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(image, weight)
        return F.conv2d(image, weight, stride=2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        image, weight = ctx.saved_tensors
        batch, channels, side, _ = image.shape
        cells = gradient.shape[2] + 1
        patches = F.pad(gradient, (1, 1, 1, 1)).unfold(2, cells, 1).unfold(3, cells, 1)
        # [out, in, patch row, cell row, patch column, cell column] → [cell pixel, patch pixel]
        taps = F.pad(weight, (0, 1, 0, 1)).view(channels, channels, 2, 2, 2, 2).flip(2, 4)
        taps = taps.permute(1, 3, 5, 0, 2, 4).reshape(1, 4 * channels, 4 * channels)
        pixels = torch.bmm(taps.expand(batch, -1, -1), patches.reshape(batch, 4 * channels, -1))
        even, odd = pixels.view(batch, channels, 2, 2, cells, cells).transpose(2, 4).unbind(3)
        of_image = torch.stack([even, odd], dim=-1).view(batch, channels, 2 * cells, -1)[:, :, :side, :side]
        return of_image, conv2d_weight(image, weight.shape, gradient, stride=2)


class Mhc3(Head):
    """MHC³, the second-order half of Moment Probing (Gao et al., ICCV 2023).

    Tokens are projected, split into groups, normalised and centred. Each group's cross-covariance with the
    next is scaled to unit columns, and two strided convolutions shrink these matrices to a vector.
    """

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
        self.conv1 = StridedConv(groups - 1)
        self.conv2 = StridedConv(groups - 1)
        side = StridedConv.output_side(StridedConv.output_side(width // groups))
        self.second_order = zero_classifier((groups - 1) * side * side, classes)

    @torch.no_grad()
    def start_on_axes(self) -> None:
        """AdamW moves fewer inputs less in a step, so the usual random start would take longer to unlearn."""
        for values in self.projection.parameters():
            values.mul_(START_ON_AXES)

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
    left = groups[:, :-1]
    right = groups[:, 1:]
    tokens, width = groups.shape[2:]
    if torch.compiler.is_exporting():  # a runtime may compute in float16, where the sums below overflow
        return F.normalize(left.transpose(2, 3) @ (right / tokens), dim=2)
    if not training or tokens >= width:
        moments = left.transpose(2, 3) @ right
        norms = moments.square().sum(2, keepdim=True).clamp_min((SMALLEST_NORM * tokens) ** 2).sqrt()
        return moments / norms
    # The fused normalisation. Column j of LᵀR has the squared length rⱼᵀ(LLᵀ)rⱼ, so with few tokens it is
    # cheaper to scale R beforehand, and neither pass touches the g by g matrices.
    left = left.contiguous()
    right = right.contiguous()
    squared_norms = (right * (left @ left.transpose(2, 3) @ right)).sum(2, keepdim=True)
    return left.transpose(2, 3) @ (right * squared_norms.clamp_min((SMALLEST_NORM * tokens) ** 2).rsqrt())


class MomentProbe(Mhc3):
    """Moment Probing (Gao et al., ICCV 2023): the mean of MHC³'s logits and a linear probe's."""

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

    @torch.no_grad()
    def mix_in(self, linear: nn.Linear, weight: float) -> None:
        for name in ("weight", "bias"):
            getattr(self.second_order, name).mul_(1 - weight)
            getattr(self.first_order, name).mul_(1 - weight).add_(getattr(linear, name), alpha=2 * weight)
