"""Linear algebra on features: decompositions, whitening, nearest neighbours and leave-one-out regression."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.runtime.devices import seeded
from mpcache.runtime.progress import progress

MOST_AXES = 256  # beyond these, the variance counts as the same in every direction
SMALLEST_VARIANCE = 1e-10
MOST_IMAGES = 10_000  # enough to estimate a covariance or quantiles
BLOCK = 2048  # the rows that a search compares at a time
ROWS_IN_A_CELL = 500
CELLS_SEARCHED = 12
LARGEST_GROUP = 1024  # that is left out at once, since the cost grows with its cube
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


class ParticularSpace:
    """Whitening weakens what the images of a class share, and so leaves what is particular to one picture."""

    def __init__(self, summaries: Tensor, shrinkage: float) -> None:
        sample = F.normalize(thinned(summaries))
        self._mean = sample.mean(dim=0)
        self._whitening = Whitening.of(F.normalize(sample - self._mean).cpu(), shrinkage).to(sample.device)

    def points(self, summaries: Tensor) -> Tensor:
        """They have length 1."""
        points = torch.empty_like(summaries)
        for block, values in zip(points.split(BLOCK), summaries.split(BLOCK), strict=True):
            block.copy_(F.normalize(self._whitening(F.normalize(values) - self._mean)))
        return points


def most_similar(queries: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's largest dot products with rows of length 1, largest first, and the rows' indices.

    Many queries among many rows are searched only in the cells of their nearest pivots. That may miss a
    distant neighbour, but hardly a near one.
    """
    count = min(count, len(rows))
    values = queries.new_full((len(queries), count), -1)
    indices = torch.zeros_like(values, dtype=torch.long)
    cells = list(_cells(queries, rows))
    with progress("Searching", sum(len(asking) for asking, _ in cells), "lookups") as advance:
        for asking, members in cells:
            for part in asking.split(BLOCK):
                for block in members.split(BLOCK):
                    best = (queries[part] @ rows[block].T).topk(min(count, len(block)))
                    values[part], kept = torch.cat([best.values, values[part]], 1).topk(count)
                    indices[part] = torch.cat([block[best.indices], indices[part]], 1).gather(1, kept)
                advance(len(part))
    return values, indices


def _cells(queries: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the indices of some queries, and of the rows among which they look."""
    if min(len(queries), len(rows)) <= MOST_IMAGES:
        yield torch.arange(len(queries), device=rows.device), torch.arange(len(rows), device=rows.device)
        return
    pivots = rows[:: min(ROWS_IN_A_CELL, math.isqrt(len(rows)))]

    # Past five million rows, this is a search in cells too, which keeps the whole near linear.
    of_queries = most_similar(queries, pivots, CELLS_SEARCHED)[1]
    of_rows = of_queries[:, :1] if queries is rows else most_similar(rows, pivots, 1)[1]

    def by_pivot(nearest: Tensor) -> tuple[Tensor, ...]:
        sizes = nearest.flatten().bincount(minlength=len(pivots)).tolist()
        return (nearest.flatten().argsort(stable=True) // nearest.shape[1]).split(sizes)

    cells = zip(by_pivot(of_queries), by_pivot(of_rows), strict=True)
    yield from (cell for cell in cells if all(map(len, cell)))


def rows_by_group(groups: Tensor) -> list[Tensor]:
    """The rows of all groups of each size, as [groups, size]. A very large group is taken in pieces."""
    by_size = defaultdict(list)
    for members in groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()):
        for piece in members.split(LARGEST_GROUP):
            by_size[len(piece)].append(piece)
    return [torch.stack(pieces) for pieces in by_size.values()]


def left_out_errors(errors: Tensor, factors: Tensor, groups: list[Tensor]) -> Tensor:
    """Turn the errors of a linear fit into those of fits that each lacked one group of `rows_by_group`.

    The product of two rows' `factors` is the weight that the target of one has in the fit of the other.
    """
    left_out = torch.empty_like(errors)
    for rows in groups:
        members = factors[rows]
        rest = torch.eye(rows.shape[1], device=errors.device) - members @ members.transpose(1, 2)
        left_out[rows] = torch.linalg.solve(rest, errors[rows])
    return left_out


class LeaveOneOut:
    """Each image's prediction from a model that was fitted on all the images outside its group.

    The model is kernel ridge regression on the summaries, whose leave-one-out predictions have a closed form.
    The kernel is taken against a fixed number of landmark images, so memory does not grow with the pairs.
    `targets_of` gives some rows' targets as [rows, outputs], since all might not fit in memory.
    """

    def __init__(self, summaries: Tensor, targets_of: Callable[[Tensor], Tensor], groups: np.ndarray) -> None:
        self._groups = torch.from_numpy(groups).to(summaries.device)
        self._centre = summaries.mean(dim=0)
        self._points = F.normalize(summaries - self._centre)
        self._penalty: float | None = None
        self._targets_of = targets_of
        # Datasets are sorted by class, and so batches and landmarks are drawn from a shuffled order.
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(summaries), generator=generator).to(summaries.device)
        outputs = targets_of(order[:1]).shape[1]
        by_group = order[self._groups].argsort(stable=True)
        self._batches = by_group.split(max(1, min(MOST_ROWS, MOST_VALUES // outputs)))
        self._landmarks = self._points[order[:LANDMARKS]]
        sizes, axes = _eigen(self._kernel(self._landmarks))
        is_kept = sizes > SMALLEST_EIGENVALUE
        self._projection = axes[:, is_kept] / sizes[is_kept].sqrt()
        sums = torch.stack([targets_of(rows).sum(dim=0) for rows in self._batches])
        self._mean = sums.sum(dim=0) / len(order)

        width = self._projection.shape[1]
        gram = summaries.new_zeros(width, width)
        moments = summaries.new_zeros(width, outputs)
        for rows in self._batches:
            features = self._kernel(self._points[rows]) @ self._projection
            gram += features.T @ features
            moments += features.T @ (targets_of(rows) - self._mean)
        sizes, axes = _eigen(gram)  # along these axes, a penalty only rescales
        self._projection = self._projection @ axes
        self._moments = axes.T @ moments
        self._sizes = sizes.clamp(min=0)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rows and their predictions. The first batch, a random sample, chooses the penalty."""
        for rows in self._batches:
            features = self._kernel(self._points[rows]) @ self._projection
            targets = self._targets_of(rows)
            groups = rows_by_group(self._groups[rows])
            errors_with = partial(self._errors, features, targets, groups)
            if self._penalty is None:
                self._penalty = min(PENALTIES, key=lambda tried: float(errors_with(tried).square().sum()))
            yield rows, targets - errors_with(self._penalty)

    def predict(self, summaries: Tensor) -> Tensor:
        """For other images, once the first of the `batches` has chosen the penalty."""
        assert self._penalty
        weights = self._projection / (self._sizes + self._penalty) @ self._moments
        return self._kernel(F.normalize(summaries - self._centre)) @ weights + self._mean

    def _errors(self, features: Tensor, targets: Tensor, groups: list[Tensor], penalty: float) -> Tensor:
        fitted = features / (self._sizes + penalty) @ self._moments + self._mean
        return left_out_errors(targets - fitted, features * (self._sizes + penalty).rsqrt(), groups)

    def _kernel(self, points: Tensor) -> Tensor:
        return gaussian_kernel_(points @ self._landmarks.T)


def gaussian_kernel_(similarities: Tensor) -> Tensor:
    """Turn the dot products of points of length 1 into their kernel, in place."""
    return similarities.sub_(1).mul_(SHARPNESS).exp_()


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    sizes, axes = eigh(matrix)
    return sizes.to(matrix), axes.to(matrix)
