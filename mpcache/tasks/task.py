"""What the rest of mpcache expects of a task. Its loss and temperature need torch: see heads/objectives.py.

An image's *label* is text. Its *target* is that label as numbers. A model's *outputs* are logits, or a
regression's values. An *outcome* is what is kept of one image's outputs in order to score them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from mpcache.errors import MpcacheError
from mpcache.runtime.display import HEADLINES

Metrics = dict[str, float]
CALIBRATION_BINS = 15


class Answers(NamedTuple):
    """For each image, how sure the model was of its whole answer, and whether all of it was right."""

    confidence: np.ndarray
    is_right: np.ndarray


class Serving(NamedTuple):
    """Turns a head's outputs into those that are served. Each list has one value, or one for each output.

    For classes, the scale is one over the temperature, and the shift favours the rare ones. For regression,
    they restore the targets' units.
    """

    scale: list[float]
    shift: list[float]

    def applied(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.array(self.scale, np.float32) + np.array(self.shift, np.float32)


UNCHANGED = Serving([1.0], [0.0])


class Marks(NamedTuple):
    """Pairs of an image and a class."""

    images: np.ndarray
    classes: np.ndarray
    are_hits: np.ndarray  # whether the class is both true and predicted


@dataclass(frozen=True)
class Task:
    name: ClassVar[str]
    has_classes: ClassVar[bool] = True  # its outputs are classes, with probabilities
    has_one_label: ClassVar[bool] = False  # each image is of exactly one class
    higher_is_better: ClassVar[bool] = True  # for its headline metric
    output_names: ClassVar[tuple[str, ...]] = ("logits", "probabilities")  # of an exported model

    def __str__(self) -> str:
        return self.name

    @property
    def headline(self) -> str:
        return HEADLINES[self.name]

    @property
    def can_sample_tokens(self) -> bool:
        """In other tasks, a sample of an image's tokens would miss small objects and bias counts or areas."""
        return self.has_one_label

    def merit(self, headline_metric: float) -> float:
        return headline_metric if self.higher_is_better else -headline_metric

    def names_in(self, label: str) -> list[str]:
        """The classes that a label names."""
        raise NotImplementedError

    def make_label(self, names: Iterable[str]) -> str:
        raise NotImplementedError

    def encode(self, labels: Sequence[str], names: list[str]) -> np.ndarray:
        """The targets for a model whose outputs have these names."""
        raise NotImplementedError

    def outcomes(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        require_finite(outputs)
        return outputs

    def metrics(self, outcomes: np.ndarray, targets: np.ndarray) -> Metrics:
        raise NotImplementedError

    def commonest_outcomes(self, targets: np.ndarray) -> np.ndarray:
        """The outcomes of always giving the commonest answer among these targets."""
        raise NotImplementedError

    def metrics_by_target(
        self, names: list[str], outcomes: np.ndarray, targets: np.ndarray
    ) -> dict[str, Metrics] | None:
        """Separate metrics for each output of a regression, since their units differ."""
        if self.has_classes:
            return None
        return {name: self.metrics(outcomes[:, [i]], targets[:, [i]]) for i, name in enumerate(names)}

    def image_metrics(self, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
        """Each image's part in the headline metric, if that metric is their mean."""
        return None

    def squared_errors(self, outcomes: np.ndarray, targets: np.ndarray, balanced: bool = False) -> np.ndarray:
        """Each image's Brier score or its like. `balanced` weights them as --balance weights the loss."""
        raise NotImplementedError

    def mistake_sizes(self, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """How badly each image is wrong. It is above zero only for a mistake."""
        raise NotImplementedError

    def describe_mistake(
        self, image: int, names: list[str], outcomes: np.ndarray, targets: np.ndarray
    ) -> tuple[str, str]:
        """The truth and the model's answer, in words."""
        raise NotImplementedError

    # The rest is only for tasks that have classes.

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """How sure the model is of each image's whole answer."""
        raise NotImplementedError

    def answers(self, outcomes: np.ndarray, targets: np.ndarray) -> Answers:
        raise NotImplementedError

    def marks(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[Marks, Marks]:
        """The true classes, and the predicted ones."""
        raise NotImplementedError

    def class_probabilities(self, outcomes: np.ndarray, index: int) -> np.ndarray:
        """Each image's probability of one class."""
        raise NotImplementedError

    def class_counts(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each class that is true or predicted somewhere: its index, hits, images and predictions."""
        true, predicted = self.marks(outcomes, targets)
        seen = np.union1d(true.classes, predicted.classes)
        lists = (true.classes[true.are_hits], true.classes, predicted.classes)
        return seen, *(np.bincount(np.searchsorted(seen, classes), minlength=len(seen)) for classes in lists)

    def confidences(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities that the model stated, and whether each came true."""
        return self.answers(outcomes, targets)

    def reliability(self, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Rows of count, mean confidence and accuracy, for the bins of confidence that are not empty."""
        confidence, is_right = self.confidences(outcomes, targets)
        bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
        counts, *sums = (np.bincount(bins, weights) for weights in (None, confidence, is_right))
        filled = counts > 0
        return np.column_stack([counts[filled], *(values[filled] / counts[filled] for values in sums)])


def require_finite(outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise MpcacheError("The model gives logits that are not finite. Use float32, or train it again.")
