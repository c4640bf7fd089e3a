"""Ridge regression on the second moments and the summary of each block, with no gradient steps.

A block's tokens are projected on their principal axes and scaled to unit length. The upper triangle of the
root of their second moments is one set of inputs, and the block's summary is another; each is centred and
scaled to unit length. Each set gives a linear kernel. The kernels' weights and the penalty minimise the loss
of leaving each group out in turn, which has a closed form. They are chosen on a sample, so that the cost
grows only linearly with the images.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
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
from mpcache.metrics.linalg import eigh, rows_by_group
from mpcache.runtime.progress import progress
from mpcache.specs import FeatureShape, Json

DUAL_IMAGES = 5000  # up to this many, the kernel matrix is solved; beyond, the inputs' scatter matrix
CHOOSING_IMAGES = 1200
PER_CLASS = 8  # leaving one out needs several images of a class, so the sample may leave out some classes
CHOOSING_STEPS = 20
STEP_SIZE = 0.3  # in the logarithms of the weights
FIRST_PENALTY = 0.1
FIRST_SHARPNESS = 10.0  # turns the fitted scores into logits
WIDTH = 256
WIDTH_FOR_BLOCKS = 128
MOMENTS_FOR_MANY = triangle_size(96)  # over all blocks
MAX_PRIMAL_INPUTS = 16_384
TOKENS_FOR_AXES = 32_768


class Weighting(NamedTuple):
    kernels: list[float]
    penalty: float
    sharpness: float


def choose_weighting(
    sets: Sequence[Tensor], targets: Tensor, groups: Tensor, objective: Objective
) -> Weighting:
    """`sets` are the sets of inputs, as [images, inputs] each."""
    kernels = torch.stack([inputs @ inputs.T for inputs in sets]).cpu()
    roots = _roots_of_weights(targets, objective).cpu()
    weights = roots[:, 0].square()
    classes = targets.unique(return_inverse=True)[1].cpu()
    wanted = F.one_hot(classes).float()
    group_rows = rows_by_group(groups)
    start = [0.0] * len(sets) + [math.log(FIRST_PENALTY), math.log(FIRST_SHARPNESS)]
    point = torch.tensor(start, requires_grad=True)
    velocity = torch.zeros(len(start))
    squares = torch.zeros(len(start))

    def unpacked() -> tuple[Tensor, Tensor, Tensor]:
        return point[:-2].softmax(0), point[-2].exp() + 1e-3, point[-1].exp()

    with torch.enable_grad(), progress("Weighting the inputs", CHOOSING_STEPS, "steps") as advance:
        for step in range(1, CHOOSING_STEPS + 1):
            shares, penalty, sharpness = unpacked()
            kernel = roots * (torch.tensordot(shares, kernels, 1) + 1) * roots.T
            inverse = torch.linalg.inv(kernel + penalty * torch.eye(len(kernel)))
            duals = inverse @ (roots * wanted)
            errors = torch.zeros_like(wanted)
            for rows in group_rows:
                errors[rows] = torch.linalg.solve(inverse[rows[:, :, None], rows[:, None]], duals[rows])
            logits = sharpness * (wanted - errors / roots)
            loss = (weights * F.cross_entropy(logits, classes, reduction="none")).mean()
            [gradient] = torch.autograd.grad(loss, point)
            velocity.lerp_(gradient, 0.3)
            squares += (gradient.square() - squares) / step
            point.data -= STEP_SIZE * velocity / (squares.sqrt() + 1e-4)
            advance(1)
    shares, penalty, sharpness = unpacked()
    return Weighting(shares.tolist(), penalty.item(), sharpness.item())


def solve_ridge(batches: Iterable[Batch], is_dual: bool, penalty: float, objective: Objective) -> Tensor:
    """Return the weights, as [inputs + 1, classes]. The last input is a constant."""

    def weighted(batch: Batch) -> tuple[Tensor, Tensor]:
        roots = _roots_of_weights(batch.targets, objective)
        return roots * F.pad(batch.inputs, (0, 1), value=1.0), roots * objective.dense(batch.targets)

    def solved(matrix: Tensor, right: Tensor) -> Tensor:
        matrix = matrix.cpu().double()
        matrix.diagonal().add_(penalty)
        return torch.linalg.solve(matrix, right.cpu().double()).float().to(right.device)

    parts = map(weighted, batches)
    if is_dual:
        inputs, wanted = map(torch.cat, zip(*parts, strict=True))
        return inputs.T @ solved(inputs @ inputs.T, wanted)
    inputs, wanted = next(parts)
    scatter = inputs.T @ inputs
    products = inputs.T @ wanted
    for inputs, wanted in parts:
        scatter.addmm_(inputs.T, inputs)
        products.addmm_(inputs.T, wanted)
    return solved(scatter, products)


def _roots_of_weights(targets: Tensor, objective: Objective) -> Tensor:
    weights = objective.weights
    return (
        torch.ones(len(targets), 1, device=targets.device)
        if weights is None
        else weights[targets, None].sqrt()
    )


class RidgeProbe(SolvedHead):
    axes: Tensor  # the blocks' rows follow each other in each of these
    token_mean: Tensor
    moment_mean: Tensor
    summary_mean: Tensor

    def __init__(self, shape: FeatureShape, classes: int, *, width: int | None = None) -> None:
        super().__init__()
        require_covariance(shape)
        self._summary_widths, self._token_widths = map(list, zip(*shape.widths, strict=True))
        require_between(2, min(MAX_MATRIX_SIDE, *self._token_widths), width=width)
        self._shape = shape
        self._classes = classes
        self._wanted_width = width
        self._allocate(width or self._usual_width(is_dual=False))

    def forward(self, features: Features) -> Tensor:
        return self.classifier(torch.cat(self._sets(self._moments(features.tokens), features.summary), 1))

    @torch.no_grad()
    def solve(self, train: Examples, validation: Examples | None, objective: Objective, chosen: Json) -> Json:
        device = self.axes.device
        # A refit keeps the search's width, so it may have to hold the validation images too.
        is_dual = len(train) <= DUAL_IMAGES * (2 if chosen else 1)
        self._allocate(chosen.get("width") or self._wanted_width or self._usual_width(is_dual))
        self.to(device)
        inputs = self.classifier.in_features
        if not is_dual and inputs > MAX_PRIMAL_INPUTS:
            raise MpcacheError(
                f"With over {DUAL_IMAGES:,} training images, ridge is limited to {MAX_PRIMAL_INPUTS:,} "
                f"inputs, and this has {inputs:,}. Use a smaller --width."
            )
        is_sampled = _sample(train.summaries().targets.cpu())
        self._fit_axes(train, is_sampled)
        sample = list(self._raw_batches(train, is_sampled))
        moments, summaries, targets = map(torch.cat, zip(*sample, strict=True))
        self.moment_mean = moments.mean(0)
        self.summary_mean = summaries.mean(0)
        sets = self._sets(moments, summaries)
        if chosen:
            weighting = Weighting(*(chosen[name] for name in Weighting._fields))
        else:
            weighting = choose_weighting(sets, targets, train.groups[is_sampled], objective)
        sizes = torch.tensor([values.shape[1] for values in sets])
        scales = torch.tensor(weighting.kernels).sqrt().repeat_interleave(sizes).to(device)
        every = chain(sample, self._raw_batches(train, ~is_sampled))
        batches = (Batch(torch.cat(self._sets(*raw), 1) * scales, wanted) for *raw, wanted in every)
        weights = solve_ridge(batches, is_dual and len(train) <= inputs, weighting.penalty, objective)
        weights *= weighting.sharpness
        self.classifier.load_state_dict({"weight": weights[:-1].T * scales, "bias": weights[-1]})
        return weighting._asdict() | self.options

    @classmethod
    @torch.no_grad()
    def moments_of(cls, tokens: Tensor) -> Tensor:
        """The inputs that this head would take from one block's tokens, for a pilot."""
        images, count, width = tokens.shape
        shape = FeatureShape(summary_width=1, tokens=count, token_width=width)
        head = cls(shape, 1, width=min(WIDTH_FOR_BLOCKS, width))
        head._set_axes(tokens[:: math.ceil(images * count / TOKENS_FOR_AXES)].flatten(0, 1).float())
        return torch.cat([head._moments(part.float()) for part in tokens.split(PER_CLASS)])

    def _usual_width(self, is_dual: bool) -> int:
        blocks = len(self._token_widths)
        if is_dual:
            return WIDTH if blocks == 1 else WIDTH_FOR_BLOCKS
        return math.isqrt(2 * MOMENTS_FOR_MANY // blocks)

    def _allocate(self, width: int) -> None:
        shape = self._shape
        width = min(width, *self._token_widths)
        moments = triangle_size(width) * len(self._token_widths)
        self.options = {"width": width}
        self.triangle = UpperTriangle(width)
        self.register_buffer("axes", torch.zeros(shape.token_width, width))
        self.register_buffer("token_mean", torch.zeros(shape.token_width))
        self.register_buffer("moment_mean", torch.zeros(moments))
        self.register_buffer("summary_mean", torch.zeros(shape.summary_width))
        self.classifier = zero_classifier(moments + shape.summary_width, self._classes)

    def _fit_axes(self, train: Examples, is_taken: Tensor) -> None:
        step = math.ceil(int(is_taken.sum()) * self._shape.tokens / TOKENS_FOR_AXES)
        seen = 0
        parts = []
        while math.gcd(step, self._shape.tokens) > 1:  # or some places in the image would never be drawn
            step += 1
        for features, _ in _taken(train, is_taken):
            parts.append(features.tokens.flatten(0, 1)[-seen % step :: step].clone())
            seen += features.tokens.shape[:2].numel()
        self._set_axes(torch.cat(parts))

    def _set_axes(self, tokens: Tensor) -> None:
        self.token_mean = tokens.mean(0)
        tokens = tokens - self.token_mean
        width = self.axes.shape[1]
        axes = [eigh(block.T @ block)[1][:, -width:] for block in tokens.split(self._token_widths, 1)]
        self.axes.copy_(torch.cat(axes).float())

    def _raw_batches(self, train: Examples, is_taken: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for features, targets in _taken(train, is_taken):
            yield self._moments(features.tokens), features.summary, targets

    def _moments(self, tokens: Tensor) -> Tensor:
        blocks = (tokens - self.token_mean).split(self._token_widths, 2)
        projected = [
            block @ axes for block, axes in zip(blocks, self.axes.split(self._token_widths), strict=True)
        ]
        root, _ = unit_root(F.normalize(torch.stack(projected, 1).flatten(0, 1), dim=2))
        return self.triangle(root).reshape(tokens.shape[0], -1)

    def _sets(self, moments: Tensor, summaries: Tensor) -> list[Tensor]:
        """Each block's moments, and then each block's summary."""
        of_moments = (moments - self.moment_mean).chunk(len(self._token_widths), 1)
        of_summaries = (summaries - self.summary_mean).split(self._summary_widths, 1)
        return [F.normalize(values) for values in (*of_moments, *of_summaries)]


def _sample(targets: Tensor) -> Tensor:
    """A mask of evenly spaced images, of all classes or, if there are very many, of evenly spaced classes."""
    classes = targets.unique()
    classes = classes[:: math.ceil(len(classes) * PER_CLASS / CHOOSING_IMAGES)]
    rows = (
        torch.isin(targets, classes).nonzero()[:, 0]
        if len(targets) > CHOOSING_IMAGES
        else torch.arange(len(targets))
    )
    places = torch.linspace(0, len(rows) - 1, min(len(rows), CHOOSING_IMAGES), dtype=torch.float64)
    return torch.zeros(len(targets), dtype=torch.bool).index_fill(0, rows[places.round().long()], True)


def _taken(train: Examples, is_taken: Tensor) -> Iterator[Batch]:
    if not is_taken.any():
        return
    seen = 0
    with progress("Solving", len(train)) as advance:
        for features, targets in train.in_order(whole=True):
            chosen = is_taken[seen : seen + len(targets)].to(targets.device)
            if chosen.any():
                yield Batch(Features(*(values[chosen] for values in features)), targets[chosen])
            seen += len(targets)
            advance(len(targets))
