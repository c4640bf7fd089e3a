"""The novelty score: how unlike the training images an image is, judging by its summary.

Summaries are scaled to length 1, and each class is described by a Gaussian. All classes share one covariance.
An image's distance is its squared Mahalanobis distance to the nearest class (Müller and Hein, 2025), less
most of that to a Gaussian of all training images (Ren et al., 2021). Its score is the share of the validation
images whose distance is smaller.
"""

from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.features import Labelled
from mpcache.metrics.linalg import Whitening, thinned

# On validation splits, these two told held-out classes from known ones best. With all of the second distance
# taken away, a model of several labels, which has only one Gaussian, would have no score.
SHRINKAGE = 10
RELATIVE_WEIGHT = 0.8
QUANTILES = 256
STEP_WIDTH = 0.01  # in standard deviations of the validation images' distances
SMALLEST_STEP_WIDTH = 1e-3
HELD_OUT_EVERY = 5  # without a validation split, every fifth training image sets the scale
FEWEST_IMAGES = 5


class Gaussians(nn.Module):
    """Gives the squared Mahalanobis distance to the nearest of several centres, as [batch, 1]."""

    centres: Tensor  # whitened

    def __init__(self, whitening: Whitening, centres: Tensor) -> None:
        super().__init__()
        self.whitening = whitening
        self.register_buffer("centres", centres)

    @classmethod
    def of(cls, values: Tensor, groups: Tensor) -> Self:
        counts = groups.bincount()
        centres = torch.zeros(len(counts), values.shape[1]).index_add_(0, groups, values) / counts[:, None]
        whitening = Whitening.of(thinned(values) - centres[thinned(groups)], SHRINKAGE)
        return cls(whitening, whitening(centres[counts > 1]))  # a single image's centre would be its features

    def forward(self, values: Tensor) -> Tensor:
        points = self.whitening(values)
        nearest = (self.centres.square().sum(dim=1) - 2 * points @ self.centres.T).amin(dim=1, keepdim=True)
        return nearest + points.square().sum(dim=1, keepdim=True)


class Novelty(nn.Module):
    """Maps summaries to scores between 0 and 1, of shape [batch, 1]."""

    mean: Tensor
    quantiles: Tensor  # of the validation images' distances
    step_width: Tensor
    columns: Tensor  # only a blend has these: the part of its summary that its first member reads

    def __init__(self, classes: Gaussians, overall: Gaussians, **buffers: Tensor) -> None:
        super().__init__()
        self.classes = classes
        self.overall = overall
        for name, values in buffers.items():
            self.register_buffer(name, values)

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        def tensors(prefix: str, *names: str) -> dict[str, Tensor]:
            return {name: torch.tensor(arrays[prefix + name]) for name in names}

        def gaussians(prefix: str) -> Gaussians:
            whitening = Whitening(**tensors(f"{prefix}whitening.", "axes", "reductions", "scale"))
            return Gaussians(whitening, **tensors(prefix, "centres"))

        buffers = tensors("", *arrays.keys() & {"mean", "quantiles", "step_width", "columns"})
        return cls(gaussians("classes."), gaussians("overall."), **buffers)

    def distances(self, summary: Tensor) -> Tensor:
        if hasattr(self, "columns"):
            summary = summary.index_select(1, self.columns)
        values = F.normalize(summary) - self.mean
        return self.classes(values) - RELATIVE_WEIGHT * self.overall(values)

    def forward(self, summary: Tensor) -> Tensor:
        # Soft steps keep the images beyond the last quantile in order, and rounding cannot make a score jump.
        steps = (self.distances(summary) - self.quantiles) / self.step_width
        return (steps / (1 + steps.abs())).mean(dim=1, keepdim=True) / 2 + 0.5


@torch.no_grad()
def fit_novelty(training: Labelled, validation: Labelled | None = None) -> dict[str, np.ndarray]:
    """Return the arrays of a Novelty, or none if there are too few images."""
    summaries = training.summary.float().cpu()
    targets = training.targets.cpu()
    if len(summaries) < FEWEST_IMAGES:
        return {}
    if validation and len(validation.targets) > 1:
        unseen = validation.summary.float().cpu()
    else:
        is_kept = torch.arange(len(summaries)) % HELD_OUT_EVERY > 0
        unseen = summaries[~is_kept]
        summaries = summaries[is_kept]
        targets = targets[is_kept]
    values = F.normalize(summaries)
    one_group = torch.zeros(len(targets), dtype=torch.long)
    mean = values.mean(dim=0)
    values -= mean
    groups = _numbered_classes(targets) if targets.ndim == 1 else one_group
    novelty = Novelty(Gaussians.of(values, groups), Gaussians.of(values, one_group), mean=mean)
    distances = novelty.distances(thinned(unseen))
    count = min(QUANTILES, len(distances))
    arrays = novelty.state_dict() | {
        "quantiles": distances.quantile((torch.arange(count) + 0.5) / count),
        "step_width": (STEP_WIDTH * distances.std()).clamp(min=SMALLEST_STEP_WIDTH),
    }
    return {name: values.numpy() for name, values in arrays.items()}


def _numbered_classes(targets: Tensor) -> Tensor:
    """Number the classes from 0. Those of only one image share a number."""
    return torch.where(targets.bincount()[targets] > 1, targets, -1).unique(return_inverse=True)[1]
