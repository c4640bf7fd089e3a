"""The three tasks: one class, several labels, or numbers."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from mpcache.tasks.task import Answers, Marks, Metrics, Task, require_finite

UNKNOWN_CLASS = -1  # indices at or below this are classes that the model lacks; they count as wrong
LIKELIEST = 8
# Only this much is kept of an image's logits, so that memory does not grow with the number of classes.
OUTCOME = np.dtype(
    [
        ("place", "i4"),  # how many classes come before the true one
        ("predicted", "i4"),
        ("confidence", "f4"),
        ("brier", "f4"),  # the squared distance between the probabilities and the truth
        ("margin", "f4"),  # of the second class over the first if there are just two, or else NaN
        ("likeliest", "i4", LIKELIEST),  # in any order; the other classes count as impossible
        ("probabilities", "f4", LIKELIEST),
    ]
)


class Classification(Task):
    """One class for each image. A label is the class's name, and a target its index."""

    name = "classification"
    has_one_label = True

    def names_in(self, label: str) -> list[str]:
        return [label]

    def make_label(self, names: Iterable[str]) -> str:
        return next(iter(names))

    def encode(self, labels: Sequence[str], names: list[str]) -> np.ndarray:
        index = {name: position for position, name in enumerate(names)}
        index |= {name: UNKNOWN_CLASS - n for n, name in enumerate(sorted(set(labels) - index.keys()))}
        return np.array([index[label] for label in labels], np.int64)

    def outcomes(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        require_finite(outputs)
        cells = (np.arange(len(targets)), targets.clip(0))
        is_known = targets > UNKNOWN_CLASS
        true = outputs[cells][:, None]
        probabilities = self.probabilities(outputs)
        # Of equal logits the first wins, as in argmax.
        ahead = (outputs > true) | ((outputs == true) & (np.arange(outputs.shape[1]) < targets[:, None]))
        count = min(LIKELIEST, outputs.shape[1])
        likeliest = np.argpartition(outputs, -count, axis=1)[:, -count:]
        outcomes = np.zeros(len(targets), OUTCOME)
        outcomes["likeliest"][:, :count] = likeliest
        outcomes["probabilities"][:, :count] = np.take_along_axis(probabilities, likeliest, axis=1)
        outcomes["place"] = np.where(is_known, ahead.sum(axis=1), np.iinfo(np.int32).max)
        outcomes["predicted"] = outputs.argmax(axis=1)
        outcomes["confidence"] = self.confidence(probabilities)
        outcomes["brier"] = np.square(probabilities).sum(axis=1) - 2 * probabilities[cells] * is_known + 1
        outcomes["margin"] = outputs[:, 1] - outputs[:, 0] if outputs.shape[1] == 2 else np.nan
        return outcomes

    def metrics(self, outcomes: np.ndarray, targets: np.ndarray) -> Metrics:
        """Balanced accuracy is the mean recall of the classes that the split has."""
        _, hits, true, predicted = self.class_counts(outcomes, targets)
        metrics = {
            "top1": np.mean(outcomes["place"] == 0),
            "top5": np.mean(outcomes["place"] < 5),
            "balanced_accuracy": np.mean(hits[true > 0] / true[true > 0]),
            "macro_f1": np.mean(2 * hits / (true + predicted)),
        }
        negatives, positives = (np.sort(outcomes["margin"][targets == label]) for label in (0, 1))
        if len(negatives) and len(positives) and not np.isnan(positives[0]):
            below = np.searchsorted(negatives, positives)
            at_most = np.searchsorted(negatives, positives, "right")
            metrics["auroc"] = ((below + at_most) / 2).mean() / len(negatives)
        return {name: float(value) for name, value in metrics.items()}

    def commonest_outcomes(self, targets: np.ndarray) -> np.ndarray:
        classes, members, counts = np.unique(targets, return_inverse=True, return_counts=True)
        order = np.argsort(-counts, stable=True)
        outcomes = np.zeros(len(targets), OUTCOME)
        outcomes["place"] = np.argsort(order)[members]
        outcomes["predicted"] = classes[order[0]]
        outcomes["margin"] = 0 if len(classes) == 2 else np.nan
        return outcomes

    def image_metrics(self, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return outcomes["place"] == 0

    def squared_errors(self, outcomes: np.ndarray, targets: np.ndarray, balanced: bool = False) -> np.ndarray:
        weights = 1 / np.bincount(targets)[targets] if balanced else np.ones(1)
        return outcomes["brier"] * (weights / weights.mean())

    def mistake_sizes(self, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.where(outcomes["place"] > 0, outcomes["confidence"], 0)

    def describe_mistake(
        self, image: int, names: list[str], outcomes: np.ndarray, targets: np.ndarray
    ) -> tuple[str, str]:
        outcome = outcomes[image]
        return names[targets[image]], f"{names[outcome['predicted']]} ({outcome['confidence']:.1%})"

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        logits = logits.astype(np.float64)
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.max(axis=1)

    def answers(self, outcomes: np.ndarray, targets: np.ndarray) -> Answers:
        return Answers(outcomes["confidence"], outcomes["place"] == 0)

    def marks(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[Marks, Marks]:
        images = np.arange(len(targets))
        are_hits = outcomes["predicted"] == targets
        return Marks(images, targets, are_hits), Marks(images, outcomes["predicted"], are_hits)

    def class_probabilities(self, outcomes: np.ndarray, index: int) -> np.ndarray:
        return (outcomes["probabilities"] * (outcomes["likeliest"] == index)).sum(axis=1, dtype=float)


class Multilabel(Task):
    """Any number of labels for an image. A label is a JSON list of names, and a target a row of 0 and 1."""

    name = "multilabel"

    def names_in(self, label: str) -> list[str]:
        return json.loads(label)

    def make_label(self, names: Iterable[str]) -> str:
        return json.dumps(sorted(set(names)), ensure_ascii=False)

    def encode(self, labels: Sequence[str], names: list[str]) -> np.ndarray:
        """Names that the model lacks are left out."""
        index = {name: position for position, name in enumerate(names)}
        targets = np.zeros((len(labels), len(names)), np.float32)
        for row, label in zip(targets, labels, strict=True):
            row[[index[name] for name in self.names_in(label) if name in index]] = 1
        return targets

    def metrics(self, outcomes: np.ndarray, targets: np.ndarray) -> Metrics:
        """A label that no image of the split has is left out of mAP."""
        _, hits, true, predicted = self.class_counts(outcomes, targets)
        precisions = [
            _average_precision(*pair) for pair in zip(outcomes.T, targets.T, strict=True) if pair[1].any()
        ]
        return {
            "map": float(np.mean(precisions or [0.0])),
            "macro_f1": float(np.sum(2 * hits / (true + predicted)) / max(1, len(hits))),
            "micro_f1": float(2 * hits.sum() / max(1, true.sum() + predicted.sum())),
        }

    def squared_errors(self, outcomes: np.ndarray, targets: np.ndarray, balanced: bool = False) -> np.ndarray:
        present = targets.sum(axis=0)
        weight_of_presence = (len(targets) - present).clip(1) / present.clip(1) if balanced else 1
        errors = np.square(self.probabilities(outcomes) - targets)
        return (errors * np.where(targets > 0, weight_of_presence, 1)).sum(axis=1)

    def mistake_sizes(self, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (outcomes * (1 - 2 * targets)).max(axis=1)

    def describe_mistake(
        self, image: int, names: list[str], outcomes: np.ndarray, targets: np.ndarray
    ) -> tuple[str, str]:
        worst = (outcomes[image] * (1 - 2 * targets[image])).argmax()
        truth = names[worst] if targets[image, worst] else f"no {names[worst]}"
        return truth, f"{names[worst]} ({self.probabilities(outcomes[image])[worst]:.1%})"

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """The probability of the least certain yes or no."""
        return np.maximum(probabilities, 1 - probabilities).min(axis=1)

    def answers(self, outcomes: np.ndarray, targets: np.ndarray) -> Answers:
        is_right = ((outcomes > 0) == (targets > 0)).all(axis=1)
        return Answers(self.confidence(self.probabilities(outcomes)), is_right)

    def commonest_outcomes(self, targets: np.ndarray) -> np.ndarray:
        return np.broadcast_to(targets.mean(axis=0) - 0.5, targets.shape)

    def marks(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[Marks, Marks]:
        true = targets > 0
        predicted = outcomes > 0
        return _marked(true, predicted), _marked(predicted, true)

    def class_probabilities(self, outcomes: np.ndarray, index: int) -> np.ndarray:
        return self.probabilities(outcomes[:, index])

    def confidences(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.probabilities(outcomes).ravel(), targets.ravel()


def _marked(is_marked: np.ndarray, is_hit: np.ndarray) -> Marks:
    images, classes = is_marked.nonzero()
    return Marks(images, classes, is_hit[is_marked])


def _average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """The mean, over the positives, of the precision among all images that score at least as much."""
    ranked = np.sort(scores)
    positives = np.sort(scores[truth > 0])
    found = len(positives) - np.searchsorted(positives, positives)
    return float(np.mean(found / (len(ranked) - np.searchsorted(ranked, positives))))


class Regression(Task):
    """One or more numbers for each image. A label is a JSON list of them, and a target the same as a row."""

    name = "regression"
    has_classes = False
    higher_is_better = False
    output_names = ("values",)

    def names_in(self, label: str) -> list[str]:
        return []

    def encode(self, labels: Sequence[str], names: list[str]) -> np.ndarray:
        return np.array([json.loads(label) for label in labels], np.float32).reshape(len(labels), len(names))

    def metrics(self, outcomes: np.ndarray, targets: np.ndarray) -> Metrics:
        """Means over the targets. R² of a target that does not vary is 0, unless it is predicted exactly."""
        errors = outcomes.astype(np.float64) - targets
        squared = np.square(errors).mean(axis=0)
        variance = targets.astype(np.float64).var(axis=0)
        unexplained = np.divide(squared, variance, out=(squared > 0).astype(float), where=variance > 0)
        return {
            "mae": float(np.abs(errors).mean()),
            "rmse": float(np.sqrt(squared).mean()),
            "r2": float(1 - unexplained.mean()),
        }

    def commonest_outcomes(self, targets: np.ndarray) -> np.ndarray:
        """Of all constant answers, the median has the least MAE."""
        return np.broadcast_to(np.median(targets, axis=0), targets.shape)

    def image_metrics(self, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.abs(outcomes - targets.astype(float)).mean(axis=1)

    def squared_errors(self, outcomes: np.ndarray, targets: np.ndarray, balanced: bool = False) -> np.ndarray:
        """In units of each target's variance."""
        variances = np.where(np.ptp(targets, axis=0), targets.var(axis=0), 1)
        return (np.square(outcomes - targets) / variances).sum(axis=1)

    def mistake_sizes(self, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return self.squared_errors(outcomes, targets)

    def describe_mistake(
        self, image: int, names: list[str], outcomes: np.ndarray, targets: np.ndarray
    ) -> tuple[str, str]:
        worst = (np.abs(outcomes[image] - targets[image]) / (targets.std(axis=0) + 1e-30)).argmax()
        return f"{names[worst]} {targets[image, worst]:.6g}", f"{outcomes[image, worst]:.6g}"
