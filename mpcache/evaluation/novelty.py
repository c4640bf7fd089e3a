"""The novelty score: how unlike the training images an image is, judging by its summary.

Summaries are scaled to length 1, and each class is described by a Gaussian. All classes share one covariance.
An image's distance is its Mahalanobis distance to the nearest class (Lee et al., 2018; Müller and Hein,
2025). Its score is the share of the validation images whose distance is smaller.
"""

from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.devices import computing_in, own_random_numbers
from mpcache.heads.head import Labelled

MOST_AXES = 512  # beyond these, the covariance is the same in every direction
MOST_IMAGES = 10_000  # for the covariance, and for the scale
SHRINKAGE = 0.1  # this share of the mean variance is added in every direction
QUANTILES = 256
STEP_WIDTH = 0.01  # in standard deviations of the validation images' distances
HELD_OUT_EVERY = 5  # without a validation split, every fifth training image sets the scale
FEWEST_IMAGES = 5
CPU = torch.device("cpu")


class Whitening(nn.Module):
    """Divides the main axes by their standard deviations, so that plain distances become Mahalanobis's."""

    axes: Tensor  # [width, axes]
    reductions: Tensor  # [axes]: the share of each axis that is taken away

    def __init__(self, axes: Tensor, reductions: Tensor) -> None:
        super().__init__()
        self.register_buffer("axes", axes.contiguous())
        self.register_buffer("reductions", reductions)

    @classmethod
    def of(cls, deviations: Tensor, shrinkage: float) -> Self:
        with own_random_numbers(CPU):
            torch.default_generator.manual_seed(0)
            _, sizes, axes = torch.svd_lowrank(deviations, min(MOST_AXES, *deviations.shape), niter=1)
        floor = (shrinkage * deviations.square().sum() / deviations.shape[1]).clamp(min=1e-12)
        return cls(axes, 1 - (floor / (floor + sizes.square())).sqrt())

    def forward(self, values: Tensor) -> Tensor:
        return values - (values @ self.axes * self.reductions) @ self.axes.T


class Novelty(nn.Module):
    """Maps summaries to scores between 0 and 1, of shape [batch, 1]."""

    mean: Tensor
    centres: Tensor  # [classes, width], whitened
    quantiles: Tensor  # of the validation images' distances
    step_width: Tensor

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        super().__init__()
        self.whitening = Whitening(torch.tensor(arrays["axes"]), torch.tensor(arrays["reductions"]))
        for name in ("mean", "centres", "quantiles", "step_width"):
            self.register_buffer(name, torch.tensor(arrays[name]))

    def forward(self, summary: Tensor) -> Tensor:
        distances = _nearest(self.whitening(F.normalize(summary) - self.mean), self.centres)
        # Soft steps keep the images beyond the last quantile in order, and rounding cannot make a score jump.
        steps = (distances - self.quantiles) / self.step_width
        return (steps / (1 + steps.abs())).mean(dim=1, keepdim=True) / 2 + 0.5


@torch.no_grad()
def fit_novelty(training: Labelled, validation: Labelled | None = None) -> dict[str, np.ndarray]:
    """Return the arrays of a Novelty, or none if there are too few images."""
    summaries, targets = (values.cpu() for values in training)
    if len(summaries) < FEWEST_IMAGES:
        return {}
    if validation and len(validation.targets) > 1:
        unseen = validation.summary
    else:
        is_held_out = torch.arange(len(summaries)) % HELD_OUT_EVERY == 0
        unseen, summaries, targets = summaries[is_held_out], summaries[~is_held_out], targets[~is_held_out]
    with computing_in("fp32", CPU):
        values = F.normalize(summaries.float())
        mean, groups = values.mean(dim=0), _groups(targets)
        values -= mean
        counts = groups.bincount()
        centres = torch.zeros(len(counts), values.shape[1]).index_add_(0, groups, values) / counts[:, None]
        whitening = Whitening.of(_thinned(values) - centres[_thinned(groups)], SHRINKAGE)
        centres = whitening(centres[counts > 1])  # the centre of a single image would be its features
        distances = _nearest(whitening(F.normalize(_thinned(unseen).cpu().float()) - mean), centres)
    count = min(QUANTILES, len(distances))
    arrays = whitening.state_dict() | {
        "mean": mean,
        "centres": centres,
        "quantiles": distances.quantile((torch.arange(count) + 0.5) / count),
        "step_width": (STEP_WIDTH * distances.std(correction=0)).clamp(min=1e-5).reshape(1),
    }
    return {name: values.numpy() for name, values in arrays.items()}


def _groups(targets: Tensor) -> Tensor:
    """Number the classes from 0. Classes of one image share a group, as do all images of other tasks."""
    if targets.ndim > 1:
        return torch.zeros(len(targets), dtype=torch.long)
    return torch.where(targets.bincount()[targets] > 1, targets, -1).unique(return_inverse=True)[1]


def _nearest(points: Tensor, centres: Tensor) -> Tensor:
    squares = points.square().sum(dim=1, keepdim=True) - 2 * points @ centres.T + centres.square().sum(dim=1)
    return squares.amin(dim=1, keepdim=True).clamp(min=0).sqrt()


def _thinned(values: Tensor) -> Tensor:
    return values[:: -(-len(values) // MOST_IMAGES)]
