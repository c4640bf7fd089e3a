"""Scaling features by their covariance, so that plain distances become Mahalanobis distances."""

from typing import Self

from torch import Tensor, nn

from mpcache.linalg import principal_axes

MOST_AXES = 256  # beyond these, the variance counts as the same in every direction
SMALLEST_VARIANCE = 1e-10
MOST_IMAGES = 10_000  # enough to estimate a covariance or quantiles


class Whitening(nn.Module):
    axes: Tensor  # [width, axes]
    reductions: Tensor  # [axes]: the share of each axis that is taken away
    scale: Tensor  # multiplies what is left

    def __init__(self, axes: Tensor, reductions: Tensor, scale: Tensor) -> None:
        super().__init__()
        for name, values in {"axes": axes.contiguous(), "reductions": reductions, "scale": scale}.items():
            self.register_buffer(name, values)

    @classmethod
    def of(cls, deviations: Tensor, shrinkage: float) -> Self:
        """`shrinkage` times the mean variance is added in every direction. The deviations are on the CPU."""
        variances, axes = principal_axes(deviations, min(MOST_AXES, *deviations.shape))
        floor = (shrinkage * deviations.square().mean()).clamp(min=SMALLEST_VARIANCE)
        return cls(axes, 1 - (floor / (floor + variances)).sqrt(), floor.rsqrt())

    def forward(self, values: Tensor) -> Tensor:
        return (values - (values @ self.axes * self.reductions) @ self.axes.T) * self.scale


def thinned(values: Tensor) -> Tensor:
    """Keep evenly spaced rows, at most MOST_IMAGES of them."""
    return values[:: -(-len(values) // MOST_IMAGES)]
