"""Ridge regression on second moments and the summary, with no gradient steps.

Tokens are projected on their principal axes and scaled to unit length. The upper triangle of the root of
their second moments is one block of inputs, and the summary is the other; each is centred and scaled to
unit length. Axes, centres and the leave-one-out error come from at most HELD_IMAGES evenly spaced images.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.errors import MpcacheError, require_between
from mpcache.features import Batch, Features
from mpcache.heads.head import Examples, SolvedHead
from mpcache.heads.layers import require_covariance, zero_classifier
from mpcache.heads.least_squares import Dual, Primal, Rows, best_fit
from mpcache.heads.matrix_root import unit_root
from mpcache.heads.objectives import Objective
from mpcache.heads.pooled import MAX_MATRIX_SIDE, UpperTriangle, triangle_size
from mpcache.linalg import eigh
from mpcache.progress import progress
from mpcache.specs import FeatureShape, Json

HELD_IMAGES = 5000
WIDTH, WIDTH_FOR_MANY = 256, 96  # above HELD_IMAGES, an inputs-by-inputs matrix has to be decomposed
MAX_PRIMAL_INPUTS = 16_384
TOKENS_FOR_AXES = 65_536


class RidgeProbe(SolvedHead):
    axes: Tensor
    token_mean: Tensor
    moment_mean: Tensor
    summary_mean: Tensor

    def __init__(self, shape: FeatureShape, classes: int, *, width: int | None = None) -> None:
        super().__init__()
        require_covariance(shape)
        require_between(2, min(MAX_MATRIX_SIDE, shape.token_width), width=width)
        self._shape, self._classes, self._wanted_width = shape, classes, width
        self._allocate(width or WIDTH_FOR_MANY)

    def forward(self, features: Features) -> Tensor:
        return self.classifier(self.inputs(features))

    def inputs(self, features: Features) -> Tensor:
        return self._joined(self._moments(features.tokens), features.summary)

    @torch.no_grad()
    def solve(self, train: Examples, validation: Examples | None, objective: Objective, chosen: Json) -> Json:
        device, stride = self.axes.device, math.ceil(len(train) / HELD_IMAGES)
        width = self._wanted_width or (WIDTH if stride == 1 else WIDTH_FOR_MANY)
        if chosen:  # a refit keeps the search's width, so it may have to hold the validation images too
            width, stride = self.options["width"], math.ceil(len(train) / (2 * HELD_IMAGES))
        self._allocate(width)
        self.to(device)
        inputs, moment_count = self.classifier.in_features, len(self.moment_mean)
        if stride > 1 and inputs > MAX_PRIMAL_INPUTS:
            raise MpcacheError(
                f"With over {HELD_IMAGES:,} training images, ridge is limited to {MAX_PRIMAL_INPUTS:,} "
                f"inputs, and this has {inputs:,}. Use a smaller --width."
            )
        self._fit_axes(train, stride)
        parts = [(self._moments(f.tokens), f.summary, targets) for f, targets in _every(stride, train)]
        moments, summaries, labels = map(torch.cat, zip(*parts, strict=True))
        del parts
        self.moment_mean, self.summary_mean = moments.mean(0), summaries.mean(0)
        held = Rows(self._joined(moments, summaries), labels)
        del moments
        system: Dual | Primal
        if stride == 1 and len(train) <= inputs:
            system = Dual(held, moment_count, objective)
        else:
            every = (Rows(self.inputs(features), targets) for features, targets in _every(1, train))
            system = Primal(held, [held] if stride == 1 else every, moment_count, objective)
        fit = best_fit(system, [chosen["moment_share"]], [chosen["penalty"]]) if chosen else best_fit(system)
        # Scores between 0 and 1 would be nearly uniform probabilities where no validation split calibrates.
        temperature = objective.calibrate(fit.left_out.to(device), labels).temperature
        self.classifier.load_state_dict({"weight": fit.weight / temperature, "bias": fit.bias / temperature})
        return {"moment_share": fit.share, "penalty": fit.penalty}

    def _allocate(self, width: int) -> None:
        shape = self._shape
        width = min(width, shape.token_width)
        self.options = {"width": width}
        self.triangle = UpperTriangle(width)
        self.register_buffer("axes", torch.zeros(shape.token_width, width))
        self.register_buffer("token_mean", torch.zeros(shape.token_width))
        self.register_buffer("moment_mean", torch.zeros(triangle_size(width)))
        self.register_buffer("summary_mean", torch.zeros(shape.summary_width))
        self.classifier = zero_classifier(triangle_size(width) + shape.summary_width, self._classes)

    def _fit_axes(self, train: Examples, stride: int) -> None:
        step, seen, parts = math.ceil(len(train) / stride * self._shape.tokens / TOKENS_FOR_AXES), 0, []
        while math.gcd(step, self._shape.tokens) > 1:  # or some places in the image would never be drawn
            step += 1
        for features, _ in _every(stride, train):
            parts.append(features.tokens.flatten(0, 1)[-seen % step :: step].clone())
            seen += features.tokens.shape[:2].numel()
        tokens = torch.cat(parts)
        self.token_mean = tokens.mean(0)
        tokens -= self.token_mean
        _, axes = eigh(tokens.T @ tokens)
        self.axes.copy_(axes[:, -self.axes.shape[1] :].float())

    def _moments(self, tokens: Tensor) -> Tensor:
        root, _ = unit_root(F.normalize((tokens - self.token_mean) @ self.axes, dim=2))
        return self.triangle(root)

    def _joined(self, moments: Tensor, summaries: Tensor) -> Tensor:
        return torch.cat(
            [F.normalize(moments - self.moment_mean), F.normalize(summaries - self.summary_mean)], 1
        )


def _every(stride: int, train: Examples) -> Iterator[Batch]:
    seen = 0
    with progress("Solving", len(train)) as advance:
        for features, targets in train.in_order(whole=True):
            chosen = slice(-seen % stride, None, stride)
            if len(targets[chosen]):
                yield Batch(Features(*(values[chosen] for values in features)), targets[chosen])
            seen += len(targets)
            advance(len(targets))
