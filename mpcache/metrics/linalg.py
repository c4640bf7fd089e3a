"""Linear algebra on features: decompositions, whitening, nearest neighbours and leave-one-out regression."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.runtime.devices import seeded
from mpcache.runtime.progress import progress

MOST_AXES = 256  # beyond these, the variance counts as the same in every direction
SMALLEST_VARIANCE = 1e-10
MOST_IMAGES = 10_000  # enough to estimate a covariance or quantiles
BLOCK = 2048  # the rows that a search compares at a time
LANDMARKS = 2048
SHARPNESS = 0.5  # of the Gaussian kernel on summaries of length 1; a linear model found fewer planted errors
PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
SMALLEST_EIGENVALUE = 1e-4  # of the landmarks' kernel; smaller ones are rounding errors
MOST_ROWS = 4096  # in a batch of LeaveOneOut
MOST_VALUES = 2**24  # in such a batch's targets


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return ascending eigenvalues and their vectors. They are float64, and so on the CPU."""
    matrix = matrix.cpu().double()
    with suppress(torch.linalg.LinAlgError):
        values, vectors = torch.linalg.eigh(matrix)
        if values.isfinite().all() and vectors.isfinite().all():
            return values, vectors
    import scipy.linalg

    # Hundreds of equal eigenvalues can defeat divide and conquer. The QR algorithm is slower, but sure.
    values, vectors = scipy.linalg.eigh(matrix.numpy(), driver="ev")
    return torch.from_numpy(values), torch.from_numpy(vectors)


def principal_axes(deviations: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the largest variances of rows on the CPU, and their axes as [width, count]."""
    with suppress(torch.linalg.LinAlgError), seeded(0):
        _, sizes, axes = torch.svd_lowrank(deviations, count, niter=1)
        if sizes.isfinite().all() and axes.isfinite().all():
            return sizes.square() / len(deviations), axes
    variances, axes = eigh(deviations.T @ deviations / len(deviations))
    return variances[-count:].clamp_min(0).to(deviations), axes[:, -count:].to(deviations)


class Whitening(nn.Module):
    axes: Tensor  # [width, axes]
    reductions: Tensor  # [axes]: the fraction of each axis that is taken away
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


def most_similar(queries: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's largest dot products with the rows, largest first, and those rows' indices."""
    found = []
    with progress("Searching", len(queries)) as advance:
        for part in queries.split(BLOCK):
            values = part.new_empty(len(part), 0)
            indices = part.new_empty(len(part), 0, dtype=torch.long)
            for start in range(0, len(rows), BLOCK):
                block = rows[start : start + BLOCK]
                best = (part @ block.T).topk(min(count, len(block)))
                values = torch.cat([values, best.values], 1)
                indices = torch.cat([indices, best.indices + start], 1)
                values, kept = values.topk(min(count, values.shape[1]))
                indices = indices.gather(1, kept)
            found.append((values, indices))
            advance(len(part))
    return torch.cat([values for values, _ in found]), torch.cat([indices for _, indices in found])


class LeaveOneOut:
    """Each image's prediction from a model that was fitted on all the other images.

    The model is kernel ridge regression on the summaries, whose leave-one-out predictions have a closed form.
    The kernel is taken against a fixed number of landmark images, so memory does not grow with the pairs.
    `targets_of` gives some rows' targets as [rows, outputs], since all might not fit in memory.
    """

    def __init__(self, summaries: Tensor, targets_of: Callable[[Tensor], Tensor]) -> None:
        self._points = F.normalize(summaries - summaries.mean(dim=0))
        self._targets_of = targets_of
        # Datasets are sorted by class, and so batches and landmarks are drawn from a shuffled order.
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(summaries), generator=generator).to(summaries.device)
        outputs = targets_of(order[:1]).shape[1]
        self._batches = order.split(max(1, min(MOST_ROWS, MOST_VALUES // outputs)))
        self._landmarks = self._points[order[:LANDMARKS]]
        sizes, axes = _eigen(self._kernel(order[:LANDMARKS]))
        is_kept = sizes > SMALLEST_EIGENVALUE
        self._projection = axes[:, is_kept] / sizes[is_kept].sqrt()
        sums = torch.stack([targets_of(rows).sum(dim=0) for rows in self._batches])
        self._mean = sums.sum(dim=0) / len(order)

        width = self._projection.shape[1]
        gram = summaries.new_zeros(width, width)
        moments = summaries.new_zeros(width, outputs)
        for rows in self._batches:
            features = self._kernel(rows) @ self._projection
            gram += features.T @ features
            moments += features.T @ (targets_of(rows) - self._mean)
        sizes, axes = _eigen(gram)  # along these axes, a penalty only rescales
        self._projection = self._projection @ axes
        self._moments = axes.T @ moments
        self._sizes = sizes.clamp(min=0)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rows and their predictions. The first batch, a random sample, chooses the penalty."""
        penalty = None
        for rows in self._batches:
            features = self._kernel(rows) @ self._projection
            targets = self._targets_of(rows)
            if penalty is None:
                errors = [(self._predict(features, targets, p) - targets).square().sum() for p in PENALTIES]
                penalty = PENALTIES[errors.index(min(errors))]
            yield rows, self._predict(features, targets, penalty)

    def _predict(self, features: Tensor, targets: Tensor, penalty: float) -> Tensor:
        shrunk = features / (self._sizes + penalty)
        leverage = (shrunk * features).sum(dim=1, keepdim=True)  # the weight of its own target in a fit
        return (shrunk @ self._moments - leverage * (targets - self._mean)) / (1 - leverage) + self._mean

    def _kernel(self, rows: Tensor) -> Tensor:
        return (SHARPNESS * (self._points[rows] @ self._landmarks.T - 1)).exp()


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    sizes, axes = eigh(matrix)
    return sizes.to(matrix), axes.to(matrix)
