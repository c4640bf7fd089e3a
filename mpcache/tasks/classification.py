"""One class for each image. A label is the class's name, and a target its index."""

from collections.abc import Iterable, Sequence

import numpy as np

from mpcache.tasks.task import Answers, Metrics, Task, require_finite

UNKNOWN_CLASS = -1  # indices at or below this are classes that the model lacks; they count as wrong
# Only this much is kept of an image's logits, so that memory does not grow with the number of classes.
OUTCOME = np.dtype(
    [
        ("place", "i4"),  # how many classes come before the true one
        ("predicted", "i4"),
        ("confidence", "f4"),
        ("brier", "f4"),  # the squared distance between the probabilities and the truth
        ("margin", "f4"),  # of the second class over the first if there are just two, or else NaN
    ]
)


class Classification(Task):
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
        own = (np.arange(len(targets)), targets.clip(0))
        is_known = targets > UNKNOWN_CLASS
        true = outputs[own][:, None]
        probabilities = self.probabilities(outputs)
        # Of equal logits the first wins, as in argmax.
        ahead = (outputs > true) | ((outputs == true) & (np.arange(outputs.shape[1]) < targets[:, None]))
        outcomes = np.empty(len(targets), OUTCOME)
        outcomes["place"] = np.where(is_known, ahead.sum(axis=1), np.iinfo(np.int32).max)
        outcomes["predicted"] = outputs.argmax(axis=1)
        outcomes["confidence"] = self.confidence(probabilities)
        outcomes["brier"] = np.square(probabilities).sum(axis=1) - 2 * probabilities[own] * is_known + 1
        outcomes["margin"] = outputs[:, 1] - outputs[:, 0] if outputs.shape[1] == 2 else np.nan
        return outcomes

    def metrics(self, outcomes: np.ndarray, targets: np.ndarray) -> Metrics:
        """Balanced accuracy is the mean recall of the classes that the split has."""
        _, hits, true, predicted = self.class_counts(outcomes, targets)
        figures = {
            "top1": np.mean(outcomes["place"] == 0),
            "top5": np.mean(outcomes["place"] < 5),
            "balanced_accuracy": np.mean(hits[true > 0] / true[true > 0]),
            "macro_f1": np.mean(2 * hits / (true + predicted)),
        }
        negatives, positives = (np.sort(outcomes["margin"][targets == label]) for label in (0, 1))
        if len(negatives) and len(positives) and not np.isnan(positives[0]):
            below = np.searchsorted(negatives, positives)
            at_most = np.searchsorted(negatives, positives, "right")
            figures["auroc"] = ((below + at_most) / 2).mean() / len(negatives)
        return {name: float(value) for name, value in figures.items()}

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
        return Answers(*self.confidences(outcomes, targets))

    def class_counts(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        seen, indices = np.unique([targets, outcomes["predicted"]], return_inverse=True)
        wanted, found = indices.reshape(2, -1)
        return seen, *(np.bincount(i, minlength=len(seen)) for i in (wanted[wanted == found], wanted, found))

    def confidences(self, outcomes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return outcomes["confidence"], outcomes["place"] == 0
