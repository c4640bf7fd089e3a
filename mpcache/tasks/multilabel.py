"""Any number of labels for each image. A label is a JSON list of names, and a target a row of 0 and 1."""

import json
from collections.abc import Iterable, Sequence

import numpy as np

from mpcache.tasks.task import Answers, Metrics, Task


class Multilabel(Task):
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

    def class_counts(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        true = targets > 0
        predicted = outcomes > 0
        seen = np.flatnonzero((true | predicted).any(axis=0))
        return seen, *(marks.sum(axis=0)[seen] for marks in (true & predicted, true, predicted))

    def confidences(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.probabilities(outcomes).ravel(), targets.ravel()


def _average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """The mean, over the positives, of the precision among all images that score at least as much."""
    ranked = np.sort(scores)
    positives = np.sort(scores[truth > 0])
    found = len(positives) - np.searchsorted(positives, positives)
    return float(np.mean(found / (len(ranked) - np.searchsorted(ranked, positives))))
