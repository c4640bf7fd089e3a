"""The loss and the calibration of each task."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from mpcache.metrics.linalg import thinned
from mpcache.tasks import CLASSIFICATION, MULTILABEL, REGRESSION, Task
from mpcache.tasks.task import UNCHANGED, Serving

SPREADS = (2**-3, 2**7)  # the standard deviations of the logits that a temperature may give
OUTPUTS_AT_A_TIME = 2**20
# The shift to rare classes divides by a power of their sizes. These were chosen without the test splits.
PRIOR_POWER = 0.5  # for several labels, or if there is no validation split to tell its cost
PRIOR_POWERS = torch.linspace(0, 0.75, 21)
AFFORDABLE_LOSS = 0.012  # of top-1, by the head's own probabilities, which are steadier than its hits
THRESHOLD_MOVES = torch.linspace(-2, 2, 17)  # in logits, from where the prior puts a label's threshold
SOFTNESS = 0.5  # of a decision, in logits, so that no single image sets a threshold
COST_OF_A_MOVE = 0.1  # in F1, over the label's number of validation images

# Computes some images' outputs on demand, where all of them at once would take gigabytes.
LazyOutputs = Callable[[slice], Tensor]


class Calibration(NamedTuple):
    temperature: float
    loss: float


class Objective:
    """A task's loss, built from the training targets.

    `balanced` weights rare and common classes alike. With None, the outputs are shifted to the rare ones.
    """

    def __init__(self, targets: Tensor, outputs: int, balanced: bool | None) -> None:
        self.trained_on = targets
        self.outputs = outputs
        self.balanced = balanced
        self.weights = self.class_weights(targets)
        self.learned = self._learned_outputs(targets)

    @staticmethod
    def served(outputs: Tensor) -> tuple[Tensor, ...]:
        """What an exported model returns, in the order of its task's `output_names`."""
        return (outputs,)

    def adopt_units(self, serving: Serving) -> None:
        """Take over the target scale and shift of a trained head. Only regression has them."""

    def class_weights(self, targets: Tensor) -> Tensor | None:
        return None

    def dense(self, targets: Tensor) -> Tensor:
        """Return the targets as [images, outputs], the form that mixup and CutMix need."""
        return targets

    def losses(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the loss of each image."""
        return self._losses(outputs, targets, smoothing, self.weights)

    def curvature(self, outputs: Tensor) -> float:
        """Estimate the loss's typical second derivative with respect to one output."""
        raise NotImplementedError

    def calibrate(self, outputs: Tensor | LazyOutputs, targets: Tensor) -> Calibration:
        """Fit the temperature, and return it with the loss that every choice on validation minimises.

        Accuracy on a few hundred images is too noisy to choose by. This uses every image's margin, and does
        not reward or punish mere confidence. As in Platt's scaling, the targets allow for one more mistake
        than was seen, or a split without any would ask for certainty.

        Classes without a training image are left out, with their images. No temperature can make those
        right, and trying would flatten the probabilities of all the others.
        """
        is_kept, learned_targets = self._among_learned(targets)
        kept_targets = learned_targets[is_kept]
        if not kept_targets.numel():
            return self._without_calibration(outputs, targets)
        weights = self.class_weights(kept_targets)
        smoothing = 2 / (len(kept_targets) + 2)
        is_whole = len(kept_targets) == len(targets) and len(self.learned) == self.outputs

        def parts() -> Iterator[tuple[Tensor, Tensor]]:
            for rows, values in in_parts(outputs, len(targets), self.outputs):
                if is_whole:
                    yield values, targets[rows]
                elif is_kept[rows].any():
                    yield values[is_kept[rows]][:, self.learned], learned_targets[rows][is_kept[rows]]

        spread = _deviation(values for values, _ in parts()) or 1.0

        def loss(log_spread: float) -> float:
            scale = math.exp(log_spread) / spread
            sums = (self._losses(v * scale, wanted, smoothing, weights).sum() for v, wanted in parts())
            return sum(part.item() for part in sums) / len(kept_targets)

        best = minimize_scalar(loss, bounds=tuple(map(math.log, SPREADS)), options={"xatol": 1e-3})
        return Calibration(spread / math.exp(best.x), float(best.fun))

    def plain(self) -> Serving:
        """What turns a head's outputs into logits or values, with nothing fitted."""
        return UNCHANGED

    def serving(self, outputs: Tensor | None, targets: Tensor | None) -> Serving:
        """Fit what turns a head's outputs into those that are served, on any validation split."""
        temperature = 1.0
        if outputs is not None and targets is not None:
            temperature = self.calibrate(outputs, targets).temperature
        shift = (
            self._shift_to_rare(outputs, targets, temperature) if self.balanced is None else torch.zeros(1)
        )
        return Serving([1 / temperature], shift.tolist() if shift.any() else [0.0])

    def _shift_to_rare(self, outputs: Tensor | None, targets: Tensor | None, temperature: float) -> Tensor:
        raise NotImplementedError

    def _losses(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        raise NotImplementedError

    def _learned_outputs(self, targets: Tensor) -> Tensor:
        """Return the indices of the outputs that occur in the training targets."""
        return targets.any(0).nonzero().flatten()

    def _among_learned(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A mask of the images that the learned outputs can get right, and the targets for those outputs."""
        return targets.new_ones(len(targets), dtype=torch.bool), targets[:, self.learned]

    def _without_calibration(self, outputs: Tensor | LazyOutputs, targets: Tensor) -> Calibration:
        parts = in_parts(outputs, len(targets), self.outputs)
        total = sum(self._losses(values, targets[rows], 0.0, None).sum().item() for rows, values in parts)
        return Calibration(1.0, total / len(targets))


class Classification(Objective):
    @staticmethod
    def served(outputs: Tensor) -> tuple[Tensor, ...]:
        return outputs, outputs.softmax(dim=1)

    def class_weights(self, targets: Tensor) -> Tensor | None:
        if not self.balanced:
            return None
        counts = torch.bincount(targets, minlength=self.outputs)
        return torch.where(counts > 0, len(targets) / (counts * (counts > 0).sum()), 0.0)

    def dense(self, targets: Tensor) -> Tensor:
        return F.one_hot(targets, self.outputs).float()

    def curvature(self, outputs: Tensor) -> float:
        probabilities = outputs.softmax(1)
        return (probabilities * (1 - probabilities)).mean().item()

    def _shift_to_rare(self, outputs: Tensor | None, targets: Tensor | None, temperature: float) -> Tensor:
        counts = torch.bincount(self.trained_on, minlength=self.outputs)
        # A high temperature flattens the prior that the head has learned. A whole shift would then make
        # the rarest class the answer to everything.
        whole = torch.where(counts > 0, (counts.max() / counts).log() / max(1.0, temperature), 0)
        if outputs is None or not whole.any():
            return PRIOR_POWER * whole
        sample = thinned(outputs)
        losses = torch.zeros_like(PRIOR_POWERS)
        for _, values in in_parts(sample, len(sample), self.outputs):
            logits = values / temperature
            answers = torch.stack([(logits + power * whole).argmax(1) for power in PRIOR_POWERS.tolist()], 1)
            chances = logits.softmax(1).gather(1, answers)
            losses += (chances[:, :1] - chances).sum(0).cpu()
        return PRIOR_POWERS[losses <= AFFORDABLE_LOSS * len(sample)].max().item() * whole

    def _losses(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        losses = F.cross_entropy(outputs, targets, label_smoothing=smoothing, reduction="none")
        if weights is None:
            return losses
        return losses * (weights[targets] if targets.ndim == 1 else targets @ weights)

    def _learned_outputs(self, targets: Tensor) -> Tensor:
        return targets.unique()

    def _among_learned(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        return torch.isin(targets, self.learned), torch.searchsorted(self.learned, targets)


class Multilabel(Objective):
    @staticmethod
    def served(outputs: Tensor) -> tuple[Tensor, ...]:
        return outputs, outputs.sigmoid()

    def class_weights(self, targets: Tensor) -> Tensor | None:
        present = targets.sum(0)
        return (len(targets) - present).clamp_min(1) / present.clamp_min(1) if self.balanced else None

    def losses(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return super().losses(outputs, targets)  # smoothing would drown a rare label

    def curvature(self, outputs: Tensor) -> float:
        return (outputs.sigmoid() * (-outputs).sigmoid()).mean().item()

    def _shift_to_rare(self, outputs: Tensor | None, targets: Tensor | None, temperature: float) -> Tensor:
        """Find each label's threshold with the best F1 on validation, and move it to a logit of 0."""
        present = self.trained_on.sum(0)
        odds_against = ((len(self.trained_on) - present) / present.clamp_min(1)).clamp_min(1)
        shift = torch.where(present > 0, PRIOR_POWER * odds_against.log(), 0)
        if outputs is None or targets is None:
            return shift
        moves = THRESHOLD_MOVES.to(shift)[:, None]
        hits = torch.zeros_like(moves + shift)
        given = torch.zeros_like(hits)
        for rows, values in in_parts(outputs, len(targets), self.outputs):
            decisions = ((values / temperature + (shift + moves)[:, None]) / SOFTNESS).sigmoid()
            hits += (decisions * targets[rows]).sum(1)
            given += decisions.sum(1)
        true = targets.sum(0)
        merits = 2 * hits / (true + given).clamp_min(1) - COST_OF_A_MOVE * moves.square() / true.clamp_min(1)
        # Beyond the odds, a label that the model cannot see would be given to every image.
        merits[(moves > 0) & (shift + moves > 0.75 * odds_against.log())] = -math.inf
        return torch.where(present > 0, shift + moves[merits.argmax(0), 0], 0)

    def _losses(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        wanted = targets + smoothing * (0.5 - targets)
        losses = F.binary_cross_entropy_with_logits(outputs, wanted, pos_weight=weights, reduction="none")
        return losses.sum(1)


class Regression(Objective):
    """Squared error on standardised targets, so that one learning rate suits any unit."""

    def __init__(self, targets: Tensor, outputs: int, balanced: bool | None) -> None:
        super().__init__(targets, outputs, balanced)
        deviation, self.mean = torch.std_mean(targets, dim=0, correction=0)
        self.deviation = torch.where(deviation > 0, deviation, 1.0)

    def adopt_units(self, serving: Serving) -> None:
        self.deviation = self.mean.new_tensor(serving.scale)
        self.mean = self.mean.new_tensor(serving.shift)

    def curvature(self, outputs: Tensor) -> float:
        return 1.0

    def calibrate(self, outputs: Tensor | LazyOutputs, targets: Tensor) -> Calibration:
        return self._without_calibration(outputs, targets)

    def plain(self) -> Serving:
        return Serving(self.deviation.tolist(), self.mean.tolist())

    def serving(self, outputs: Tensor | None, targets: Tensor | None) -> Serving:
        return self.plain()

    def _losses(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        return (outputs - (targets - self.mean) / self.deviation).square().sum(1) / 2


def in_parts(outputs: Tensor | LazyOutputs, images: int, width: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield the outputs of a few images at a time, to limit the memory of what is computed from them."""
    step = max(1, OUTPUTS_AT_A_TIME // width)
    for start in range(0, images, step):
        rows = slice(start, start + step)
        yield rows, outputs[rows] if isinstance(outputs, Tensor) else outputs(rows)


def _deviation(parts: Iterable[Tensor]) -> float:
    """The standard deviation of all the parts' values together."""
    moments = [(part.numel(), *map(float, torch.var_mean(part, correction=0))) for part in parts]
    sizes, variances, means = np.array(moments).T
    squares = sizes @ (variances + (means - np.average(means, weights=sizes)) ** 2)
    return math.sqrt(squares / max(1, sizes.sum() - 1))


OBJECTIVES: dict[Task, type[Objective]] = {
    CLASSIFICATION: Classification,
    MULTILABEL: Multilabel,
    REGRESSION: Regression,
}
