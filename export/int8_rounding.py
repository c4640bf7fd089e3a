"""Choosing the 8-bit integers that stand for a layer's weights and inputs.

Two published methods keep the error low. SmoothQuant (Xiao et al., 2023) moves part of each input channel's
range into the weights. GPTQ (Frantar et al., 2023) lets later weights make up for the rounding of earlier
ones.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

PEAK, LEVELS = 127, 255  # of the signed weights, and of the unsigned inputs
SMOOTHING = 0.5  # the power of its range that an input channel is divided by
HEADROOM = 1.2  # other images exceed the observed range, and clipping costs far more than rounding
DAMPING = 0.1  # the inputs are a small sample, so their correlations are only partly trusted
TINY = 1e-12


class Observed(NamedTuple):
    """What a layer received from the calibration images."""

    rows: Tensor  # a sample, [rows, channels]
    low: Tensor  # of each channel
    high: Tensor


class Inputs(NamedTuple):
    """An input becomes `round(value * factors) + zero`, limited to 0 to 255."""

    factors: Tensor
    zero: int

    @classmethod
    def of(cls, seen: Observed) -> Self:
        peaks = torch.maximum(seen.high, -seen.low)
        shares = peaks.clamp_min(peaks.median() / 4 + TINY) ** -SMOOTHING  # a quiet channel may yet wake up
        low, high = (seen.low * shares).min().clamp_max(0), (seen.high * shares).max().clamp_min(0)
        step = HEADROOM * (high - low + TINY) / LEVELS
        return cls(shares / step, round(float(-low * HEADROOM / step)))

    def error(self, rows: Tensor, weights: Tensor) -> float:
        """Compare the typical error that rounding causes in the layer's output with its typical variation."""
        rounded = (rows * self.factors).round().clamp(-self.zero, LEVELS - self.zero) / self.factors
        error, variation = (
            ((rows - other) @ weights).norm(dim=1).median() for other in (rounded, rows.mean(0))
        )
        return float(error / (variation + TINY))


def nearest(weights: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the integers and their scales, with one scale for each position along `axis`."""
    others = [other for other in range(weights.ndim) if other != axis]
    scales = weights.abs().amax(others, keepdim=True) / PEAK + TINY
    return (weights / scales).round().to(torch.int8), scales


def compensated(weights: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Round weights [inputs, outputs] so that their product with `rows` changes least.

    A CPU without VNNI adds the products of each two neighbouring inputs in 16 bits. The sum of their two
    weights is therefore kept within the range of one, so that this can never overflow.
    """
    pairs = weights[:-1:2] + weights[1::2]
    scales = torch.cat([weights, pairs]).abs().amax(0) / PEAK + TINY
    moments = (rows.T @ rows).double()
    moments.diagonal().add_(DAMPING * moments.diagonal().median() + 1e-4 * moments.diagonal().mean() + TINY)
    # Row i of `shares` says how much of each earlier weight's error the i-th weight takes on.
    root = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1).T
    shares = (root / root.diagonal()[:, None]).float().contiguous().numpy()
    exact = (weights / scales).numpy()
    integers, errors = exact.copy(), exact.copy()
    for i in range(len(exact)):
        before = integers[i - 1] if i % 2 else 0 * integers[i]
        wanted = exact[i] + shares[i, :i] @ errors[:i]
        integers[i] = wanted.round().clip(-PEAK - before.clip(max=0), PEAK - before.clip(min=0))
        errors[i] -= integers[i]
    return torch.from_numpy(integers).to(torch.int8), scales
