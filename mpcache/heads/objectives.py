"""What a head's outputs are trained to mean, for each task."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

from mpcache.specs import CLASSIFICATION, MULTILABEL, REGRESSION

SPREADS = (2**-3, 2**7)  # the standard deviations of the logits that a temperature may give


class Tempered(NamedTuple):
    temperature: float
    loss: float


class Objective:
    """Built from the training targets. With `balanced`, rare classes count as much as common ones."""

    def __init__(self, targets: Tensor, outputs: int, balanced: bool) -> None:
        self.outputs, self.balanced = outputs, balanced
        self.weights = self.class_weights(targets)

    def class_weights(self, targets: Tensor) -> Tensor | None:
        return None

    def dense(self, targets: Tensor) -> Tensor:
        """[images, outputs], which can be mixed."""
        return targets

    def losses(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """One for each image."""
        return self._losses(outputs, targets, smoothing, self.weights)

    def curvature(self, outputs: Tensor) -> float:
        """The loss's typical second derivative by one output."""
        raise NotImplementedError

    def tempered(self, outputs: Tensor, targets: Tensor) -> Tempered:
        """The held-out loss at its best temperature: what every choice on validation minimises.

        Accuracy on a few hundred images is too noisy to choose by. This uses every image's margin, and does
        not reward or punish mere confidence. As in Platt's scaling, the targets allow for one more mistake
        than was seen, or a split without any would ask for certainty.
        """
        spread, weights = outputs.std().item() or 1.0, self.class_weights(targets)

        def loss(log_spread: float) -> float:
            scaled = outputs * (math.exp(log_spread) / spread)
            return self._losses(scaled, targets, 2 / (len(targets) + 2), weights).mean().item()

        best = minimize_scalar(loss, bounds=tuple(map(math.log, SPREADS)), options={"xatol": 1e-3})
        return Tempered(spread / math.exp(best.x), float(best.fun))

    def rescaling(self, temperature: float) -> tuple[list[float], list[float]]:
        """The scale and shift that turn a head's outputs into what is served."""
        return [1 / temperature], [0.0]

    def _losses(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        raise NotImplementedError


class Classification(Objective):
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

    def _losses(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        losses = F.cross_entropy(outputs, targets, label_smoothing=smoothing, reduction="none")
        if weights is None:
            return losses
        return losses * (weights[targets] if targets.ndim == 1 else targets @ weights)


class Multilabel(Objective):
    def class_weights(self, targets: Tensor) -> Tensor | None:
        present = targets.sum(0)
        return (len(targets) - present).clamp_min(1) / present.clamp_min(1) if self.balanced else None

    def losses(self, outputs: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return super().losses(outputs, targets)  # smoothing would drown a rare label

    def curvature(self, outputs: Tensor) -> float:
        return (outputs.sigmoid() * (-outputs).sigmoid()).mean().item()

    def _losses(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        wanted = targets + smoothing * (0.5 - targets)
        losses = F.binary_cross_entropy_with_logits(outputs, wanted, pos_weight=weights, reduction="none")
        return losses.sum(1)


class Regression(Objective):
    """Heads learn standardised targets, so that one learning rate suits any unit."""

    def __init__(self, targets: Tensor, outputs: int, balanced: bool) -> None:
        super().__init__(targets, outputs, balanced)
        deviation, self.mean = torch.std_mean(targets, dim=0, correction=0)
        self.deviation = torch.where(deviation > 0, deviation, 1.0)

    def adopt_units(self, scale: list[float], shift: list[float]) -> None:
        """Those of a head that is trained already."""
        self.deviation, self.mean = self.mean.new_tensor(scale), self.mean.new_tensor(shift)

    def curvature(self, outputs: Tensor) -> float:
        return 1.0

    def tempered(self, outputs: Tensor, targets: Tensor) -> Tempered:
        return Tempered(1.0, self.losses(outputs, targets).mean().item())

    def rescaling(self, temperature: float) -> tuple[list[float], list[float]]:
        return self.deviation.tolist(), self.mean.tolist()

    def _losses(self, outputs: Tensor, targets: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
        return (outputs - (targets - self.mean) / self.deviation).square().sum(1) / 2


OBJECTIVES: dict[str, type[Objective]] = {
    CLASSIFICATION: Classification,
    MULTILABEL: Multilabel,
    REGRESSION: Regression,
}
