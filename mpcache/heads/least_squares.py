"""Ridge regression of one-hot labels on two blocks of inputs, tuned by the exact leave-one-out error.

The first block is scaled by the root of `share` and the second by that of 1 - `share`. The intercept has no
penalty. One eigendecomposition for each share serves every penalty. It is made in float64, on the CPU.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpcache.heads.objectives import Objective
from mpcache.linalg import eigh

SHARES = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)
PENALTIES = tuple(10 ** (half / 2) for half in range(-6, 5))


class Rows(NamedTuple):
    inputs: Tensor
    labels: Tensor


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

    def __init__(self, held: Rows, first_block: int, objective: Objective) -> None:
        self.held, self.first_block, self.objective = held, first_block, objective
        self.row_weights = _wide(self.weights_of(held))
        self.one_hot = _wide(objective.dense(held.labels))

    def weights_of(self, rows: Rows) -> Tensor:
        weights = self.objective.weights
        return rows.inputs.new_ones(len(rows.labels), 1) if weights is None else weights[rows.labels, None]

    def shares(self, share: float) -> Tensor:
        is_first = torch.arange(self.held.inputs.shape[1]) < self.first_block
        return torch.where(is_first, share, 1 - share).double()[:, None]

    def spectrum(self, share: float) -> Spectrum:
        raise NotImplementedError


class Dual(System):
    """Solves through the kernel matrix, for few rows. All of them are `held` in memory."""

    def __init__(self, held: Rows, first_block: int, objective: Objective) -> None:
        super().__init__(held, first_block, objective)
        self.total, roots = self.row_weights.sum(), self.row_weights.sqrt()
        self.input_mean = _wide(self.weights_of(held).T @ held.inputs) / self.total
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
        spreads, along = spreads.clamp_min(0), axes.T @ self._labels

        def weights_for(penalty: float) -> Tensor:
            duals = self.row_weights.sqrt() * (axes @ (along / (spreads[:, None] + penalty)))
            inputs = self.held.inputs
            return self.shares(share) * _wide(inputs.T @ duals.float().to(inputs.device))

        return Spectrum(spreads, axes * spreads.sqrt(), spreads.sqrt()[:, None] * along, weights_for)


class Primal(System):
    """Solves through the scatter matrix, reading many rows once. `held` is a sample of them."""

    def __init__(self, held: Rows, every: Iterable[Rows], first_block: int, objective: Objective) -> None:
        super().__init__(held, first_block, objective)
        width = held.inputs.shape[1]
        scatter = held.inputs.new_zeros(width, width)
        sums, counts = (held.inputs.new_zeros(objective.outputs, columns) for columns in (width, 1))
        for rows in every:
            weights = self.weights_of(rows)
            scatter.addmm_(rows.inputs.T, weights * rows.inputs)
            one_hot = objective.dense(rows.labels).T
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
        spreads, axes = spreads.clamp_min(0), roots * axes
        held = self.row_weights.sqrt() * (_wide(self.held.inputs) - self.input_mean) @ axes
        products = axes.T @ self._products
        return Spectrum(
            spreads, held, products, lambda penalty: axes @ (products / (spreads[:, None] + penalty))
        )


def best_fit(system: System, shares: Sequence[float] = SHARES, penalties: Sequence[float] = PENALTIES) -> Fit:
    roots, lowest = system.row_weights.sqrt(), None
    wanted = roots * (system.one_hot - system.label_mean)
    for share in shares:
        spectrum = system.spectrum(share)
        squares = spectrum.held.square()
        for penalty in penalties:
            shrinking = 1 / (spectrum.spreads[:, None] + penalty)
            leverage = system.row_weights / system.total + squares @ shrinking
            errors = (wanted - spectrum.held @ (shrinking * spectrum.products)) / (1 - leverage)
            error = errors.square().sum().item()
            if lowest is None or error < lowest:
                lowest, best = error, (share, penalty, spectrum.weights_for, errors)
    share, penalty, weights_for, errors = best
    weights = weights_for(penalty)
    bias = (system.label_mean - system.input_mean @ weights)[0]
    return Fit(share, penalty, weights.T.float(), bias.float(), (system.one_hot - errors / roots).float())


def _wide(values: Tensor) -> Tensor:
    return values.cpu().double()
