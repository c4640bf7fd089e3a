"""Each image's prediction from a model that was fitted on all the other images.

The model is kernel ridge regression on the summaries, whose leave-one-out predictions have a closed form.
The kernel is taken against a fixed number of landmark images, so memory does not grow with the pairs.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.linalg import eigh

LANDMARKS = 2048
SHARPNESS = 0.5  # of the Gaussian kernel on summaries of length 1; a linear model found fewer planted errors
PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
SMALLEST_EIGENVALUE = 1e-4  # of the landmarks' kernel; smaller ones are rounding errors
MOST_ROWS, MOST_VALUES = 4096, 2**24  # in a batch


class LeaveOneOut:
    """`targets_of` gives these rows' targets as [rows, outputs], since all might not fit in memory."""

    def __init__(self, summaries: Tensor, targets_of: Callable[[Tensor], Tensor]) -> None:
        self._points, self._targets_of = F.normalize(summaries - summaries.mean(dim=0)), targets_of
        # Datasets are sorted by class, and so batches and landmarks are drawn from a shuffled order.
        order = torch.randperm(len(summaries), generator=torch.Generator().manual_seed(0)).to(
            summaries.device
        )
        outputs = targets_of(order[:1]).shape[1]
        self._batches = order.split(max(1, min(MOST_ROWS, MOST_VALUES // outputs)))
        self._landmarks = self._points[order[:LANDMARKS]]
        sizes, axes = _eigen(self._kernel(order[:LANDMARKS]))
        is_kept = sizes > SMALLEST_EIGENVALUE
        self._projection = axes[:, is_kept] / sizes[is_kept].sqrt()
        self._mean = torch.stack([targets_of(rows).sum(dim=0) for rows in self._batches]).sum(dim=0) / len(
            order
        )

        width = self._projection.shape[1]
        gram, moments = summaries.new_zeros(width, width), summaries.new_zeros(width, outputs)
        for rows in self._batches:
            features = self._kernel(rows) @ self._projection
            gram += features.T @ features
            moments += features.T @ (targets_of(rows) - self._mean)
        sizes, axes = _eigen(gram)  # along these axes, a penalty only rescales
        self._projection, self._moments, self._sizes = (
            self._projection @ axes,
            axes.T @ moments,
            sizes.clamp(min=0),
        )

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield rows and their predictions. The first batch, a random sample, chooses the penalty."""
        penalty = None
        for rows in self._batches:
            features, targets = self._kernel(rows) @ self._projection, self._targets_of(rows)
            if penalty is None:
                errors = {
                    one: (self._predict(features, targets, one) - targets).square().sum() for one in PENALTIES
                }
                penalty = min(errors, key=lambda one: float(errors[one]))
            yield rows, self._predict(features, targets, penalty)

    def _predict(self, features: Tensor, targets: Tensor, penalty: float) -> Tensor:
        shrunk = features / (self._sizes + penalty)
        leverage = (shrunk * features).sum(
            dim=1, keepdim=True
        )  # the weight of an image's own target in its fit
        return (shrunk @ self._moments - leverage * (targets - self._mean)) / (1 - leverage) + self._mean

    def _kernel(self, rows: Tensor) -> Tensor:
        return (SHARPNESS * (self._points[rows] @ self._landmarks.T - 1)).exp()


def _eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    sizes, axes = eigh(matrix)
    return sizes.to(matrix), axes.to(matrix)
