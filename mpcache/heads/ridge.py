"""Ridge regression on second moments and the summary, with no gradient steps.

Tokens are projected on their principal axes and scaled to unit length. The upper triangle of the root of
their second moments is one block of inputs, and the summary is the other; each is centred and scaled to
unit length. Axes, centres and the leave-one-out error come from at most HELD_IMAGES evenly spaced images.

The blocks are scaled by the roots of `share` and 1 - `share`, and fitted to one-hot labels with an
unpenalised intercept. The exact leave-one-out error chooses the share and the penalty. One
eigendecomposition for each share, in float64 on the CPU, serves every penalty.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.errors import MpcacheError, require_between
from mpcache.features import Batch, Features
from mpcache.heads.head import Examples, SolvedHead
from mpcache.heads.layers import require_covariance, zero_classifier
from mpcache.heads.objectives import Objective
from mpcache.heads.pooling import MAX_MATRIX_SIDE, UpperTriangle, triangle_size, unit_root
from mpcache.metrics.linalg import eigh, left_out_errors, rows_by_group
from mpcache.runtime.progress import progress
from mpcache.specs import FeatureShape, Json

SHARES = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)
PENALTIES = tuple(10 ** (half / 2) for half in range(-6, 5))
HELD_IMAGES = 5000
WIDTH = 256
WIDTH_FOR_MANY = 96  # above HELD_IMAGES, an inputs-by-inputs matrix has to be decomposed
MAX_PRIMAL_INPUTS = 16_384
TOKENS_FOR_AXES = 65_536


class Fit(NamedTuple):
    share: float
    penalty: float
    weight: Tensor  # [classes, inputs], for the inputs as they were given
    bias: Tensor
    left_out: Tensor  # each held row's prediction by the fit to all other rows


class Spectrum(NamedTuple):
    """The centred, weighted problem, expressed in its principal axes."""

    spreads: Tensor  # [axes]
    held: Tensor  # [held rows, axes]
    products: Tensor  # [axes, classes], of the inputs and the labels
    weights_for: Callable[[float], Tensor]  # penalty → [inputs, classes]


class System:
    total: Tensor  # of the rows' weights
    input_mean: Tensor
    label_mean: Tensor

    def __init__(self, held: Batch, first_block: int, objective: Objective) -> None:
        self.held = held
        self.first_block = first_block
        self.objective = objective
        self.row_weights = _wide(self.sample_weights(held))
        self.one_hot = _wide(objective.dense(held.targets))

    def sample_weights(self, rows: Batch) -> Tensor:
        weights = self.objective.weights
        return rows.inputs.new_ones(len(rows.targets), 1) if weights is None else weights[rows.targets, None]

    def shares(self, share: float) -> Tensor:
        is_first = torch.arange(self.held.inputs.shape[1]) < self.first_block
        return torch.where(is_first, share, 1 - share).double()[:, None]

    def spectrum(self, share: float) -> Spectrum:
        raise NotImplementedError


class Dual(System):
    """Solves through the kernel matrix, for few rows. All of them are `held` in memory."""

    def __init__(self, held: Batch, first_block: int, objective: Objective) -> None:
        super().__init__(held, first_block, objective)
        self.total = self.row_weights.sum()
        roots = self.row_weights.sqrt()
        self.input_mean = _wide(self.sample_weights(held).T @ held.inputs) / self.total
        self.label_mean = self.row_weights.T @ self.one_hot / self.total
        self._labels = roots * (self.one_hot - self.label_mean)
        self._kernels = []
        for block in held.inputs.tensor_split([first_block], dim=1):
            kernel = _wide(block @ block.T)
            means = kernel @ self.row_weights / self.total
            kernel += self.row_weights.T @ means / self.total - means - means.T
            self._kernels.append(kernel.mul_(roots).mul_(roots.T))

    def spectrum(self, share: float) -> Spectrum:
        spreads, axes = eigh(self._kernels[1].lerp(self._kernels[0], share))
        spreads = spreads.clamp_min(0)
        along = axes.T @ self._labels

        def weights_for(penalty: float) -> Tensor:
            duals = self.row_weights.sqrt() * (axes @ (along / (spreads[:, None] + penalty)))
            inputs = self.held.inputs
            return self.shares(share) * _wide(inputs.T @ duals.float().to(inputs.device))

        return Spectrum(spreads, axes * spreads.sqrt(), spreads.sqrt()[:, None] * along, weights_for)


class Primal(System):
    """Solves through the scatter matrix, reading many rows once. `held` is a sample of them."""

    def __init__(self, held: Batch, every: Iterable[Batch], first_block: int, objective: Objective) -> None:
        super().__init__(held, first_block, objective)
        width = held.inputs.shape[1]
        scatter = held.inputs.new_zeros(width, width)
        sums = held.inputs.new_zeros(objective.outputs, width)
        counts = held.inputs.new_zeros(objective.outputs, 1)
        for rows in every:
            weights = self.sample_weights(rows)
            scatter.addmm_(rows.inputs.T, weights * rows.inputs)
            one_hot = objective.dense(rows.targets).T
            sums.addmm_(one_hot, weights * rows.inputs)
            counts.addmm_(one_hot, weights)
        self.total = _wide(counts).sum()
        self.input_mean = _wide(sums).sum(0, keepdim=True) / self.total
        self.label_mean = _wide(counts).T / self.total
        self._scatter = _wide(scatter) - self.total * self.input_mean.T @ self.input_mean
        self._products = _wide(sums).T - self.total * self.input_mean.T @ self.label_mean

    def spectrum(self, share: float) -> Spectrum:
        roots = self.shares(share).sqrt()
        spreads, axes = eigh(roots * self._scatter * roots.T)
        spreads = spreads.clamp_min(0)
        axes = roots * axes
        held = self.row_weights.sqrt() * (_wide(self.held.inputs) - self.input_mean) @ axes
        products = axes.T @ self._products
        return Spectrum(
            spreads, held, products, lambda penalty: axes @ (products / (spreads[:, None] + penalty))
        )


def best_fit(
    system: System, groups: Tensor, shares: Sequence[float] = SHARES, penalties: Sequence[float] = PENALTIES
) -> Fit:
    group_rows = rows_by_group(groups)
    roots = system.row_weights.sqrt()
    lowest = None
    wanted = roots * (system.one_hot - system.label_mean)
    for share in shares:
        spectrum = system.spectrum(share)
        for penalty in penalties:
            shrinking = 1 / (spectrum.spreads[:, None] + penalty)
            factors = torch.cat([roots / system.total.sqrt(), spectrum.held * shrinking.sqrt().T], dim=1)
            errors = wanted - spectrum.held @ (shrinking * spectrum.products)
            errors = left_out_errors(errors, factors, group_rows)
            error = errors.square().sum().item()
            if lowest is None or error < lowest:
                lowest = error
                best = (share, penalty, spectrum.weights_for, errors)
    share, penalty, weights_for, errors = best
    weights = weights_for(penalty)
    bias = (system.label_mean - system.input_mean @ weights)[0]
    return Fit(share, penalty, weights.T.float(), bias.float(), (system.one_hot - errors / roots).float())


def _wide(values: Tensor) -> Tensor:
    return values.cpu().double()


class RidgeProbe(SolvedHead):
    axes: Tensor
    token_mean: Tensor
    moment_mean: Tensor
    summary_mean: Tensor

    def __init__(self, shape: FeatureShape, classes: int, *, width: int | None = None) -> None:
        super().__init__()
        require_covariance(shape)
        require_between(2, min(MAX_MATRIX_SIDE, shape.token_width), width=width)
        self._shape = shape
        self._classes = classes
        self._wanted_width = width
        self._allocate(width or WIDTH_FOR_MANY)

    def forward(self, features: Features) -> Tensor:
        return self.classifier(self.inputs(features))

    def inputs(self, features: Features) -> Tensor:
        return self._joined(self._moments(features.tokens), features.summary)

    @torch.no_grad()
    def solve(self, train: Examples, validation: Examples | None, objective: Objective, chosen: Json) -> Json:
        device = self.axes.device
        stride = math.ceil(len(train) / HELD_IMAGES)
        width = self._wanted_width or (WIDTH if stride == 1 else WIDTH_FOR_MANY)
        if chosen:  # a refit keeps the search's width, so it may have to hold the validation images too
            width = self.options["width"]
            stride = math.ceil(len(train) / (2 * HELD_IMAGES))
        self._allocate(width)
        self.to(device)
        inputs = self.classifier.in_features
        moment_count = len(self.moment_mean)
        if stride > 1 and inputs > MAX_PRIMAL_INPUTS:
            raise MpcacheError(
                f"With over {HELD_IMAGES:,} training images, ridge is limited to {MAX_PRIMAL_INPUTS:,} "
                f"inputs, and this has {inputs:,}. Use a smaller --width."
            )
        self._fit_axes(train, stride)
        parts = [(self._moments(f.tokens), f.summary, targets) for f, targets in _every(stride, train)]
        moments, summaries, labels = map(torch.cat, zip(*parts, strict=True))
        del parts
        self.moment_mean = moments.mean(0)
        self.summary_mean = summaries.mean(0)
        held = Batch(self._joined(moments, summaries), labels)
        del moments
        system: Dual | Primal
        if stride == 1 and len(train) <= inputs:
            system = Dual(held, moment_count, objective)
        else:
            every = (Batch(self.inputs(features), targets) for features, targets in _every(1, train))
            system = Primal(held, [held] if stride == 1 else every, moment_count, objective)
        settings = ([chosen["moment_share"]], [chosen["penalty"]]) if chosen else ()
        fit = best_fit(system, train.groups[::stride], *settings)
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
        step = math.ceil(len(train) / stride * self._shape.tokens / TOKENS_FOR_AXES)
        seen = 0
        parts = []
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
        blocks = [moments - self.moment_mean, summaries - self.summary_mean]
        return torch.cat([F.normalize(block) for block in blocks], 1)


def _every(stride: int, train: Examples) -> Iterator[Batch]:
    seen = 0
    with progress("Solving", len(train)) as advance:
        for features, targets in train.in_order(whole=True):
            chosen = slice(-seen % stride, None, stride)
            if len(targets[chosen]):
                yield Batch(Features(*(values[chosen] for values in features)), targets[chosen])
            seen += len(targets)
            advance(len(targets))
