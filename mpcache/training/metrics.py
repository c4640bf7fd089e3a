"""Figures of merit, without torch. Logits are reduced batch by batch to one outcome for each image."""

import numpy as np

from mpcache.data.targets import UNKNOWN_CLASS
from mpcache.errors import MpcacheError
from mpcache.specs import CLASSIFICATION, MULTILABEL, REGRESSION

NEVER = np.iinfo(np.int32).max
CALIBRATION_BINS = 15
OUTCOME = np.dtype(
    [
        ("place", "i4"),  # how many classes come before the true one
        ("predicted", "i4"),
        ("confidence", "f4"),
        ("brier", "f4"),  # the squared distance between the probabilities and the truth
        ("margin", "f4"),  # of the second class over the first if there are just two, or else NaN
    ]
)


def require_finite(outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise MpcacheError("The model gives logits that are not finite. Use float32, or train it again.")


def probabilities_of(task: str, logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64)
    if task == MULTILABEL:
        return np.exp(-np.logaddexp(0, -logits))
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def outcomes_of(task: str, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """With one class an image, an OUTCOME, so that memory does not grow with the classes. Else `outputs`."""
    require_finite(outputs)
    if task != CLASSIFICATION:
        return outputs
    own, is_known = (np.arange(len(targets)), targets.clip(0)), targets > UNKNOWN_CLASS
    true, probabilities = outputs[own][:, None], probabilities_of(task, outputs)
    # Ties go as in argmax.
    ahead = (outputs > true) | ((outputs == true) & (np.arange(outputs.shape[1]) < targets[:, None]))
    outcomes = np.empty(len(targets), OUTCOME)
    outcomes["place"] = np.where(is_known, ahead.sum(axis=1), NEVER)
    outcomes["predicted"] = outputs.argmax(axis=1)
    outcomes["confidence"] = probabilities.max(axis=1)
    outcomes["brier"] = np.square(probabilities).sum(axis=1) - 2 * probabilities[own] * is_known + 1
    outcomes["margin"] = outputs[:, 1] - outputs[:, 0] if outputs.shape[1] == 2 else np.nan
    return outcomes


def metrics_of(task: str, outcomes: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    figures = {CLASSIFICATION: _classification, MULTILABEL: _multilabel, REGRESSION: _regression}[task]
    return {name: float(value) for name, value in figures(outcomes, targets).items()}


def metrics_by_target(
    names: list[str], values: np.ndarray, targets: np.ndarray
) -> dict[str, dict[str, float]]:
    """A regression's figures, for each of its targets alone."""
    return {name: metrics_of(REGRESSION, values[:, [i]], targets[:, [i]]) for i, name in enumerate(names)}


def class_counts(task: str, outcomes: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each class that is true or predicted somewhere: its index, hits, true images and predicted ones."""
    if task == MULTILABEL:
        true, predicted = targets > 0, outcomes > 0
        seen = np.flatnonzero((true | predicted).any(axis=0))
        return seen, *(marks.sum(axis=0)[seen] for marks in (true & predicted, true, predicted))
    seen, indices = np.unique([targets, outcomes["predicted"]], return_inverse=True)
    wanted, found = indices.reshape(2, -1)
    return seen, *(np.bincount(i, minlength=len(seen)) for i in (wanted[wanted == found], wanted, found))


def average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """The mean, over the positives, of the precision among all images that score at least as much."""
    ranked, positives = np.sort(scores), np.sort(scores[truth > 0])
    found = len(positives) - np.searchsorted(positives, positives)
    return float(np.mean(found / (len(ranked) - np.searchsorted(ranked, positives))))


def reliability(task: str, outcomes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Rows of count, mean confidence and accuracy, for the bins of confidence that are not empty."""
    if task == MULTILABEL:
        confidence, is_right = probabilities_of(task, outcomes).ravel(), targets.ravel()
    else:
        confidence, is_right = outcomes["confidence"], outcomes["place"] == 0
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    counts, *sums = (np.bincount(bins, weights) for weights in (None, confidence, is_right))
    filled = counts > 0
    return np.column_stack([counts[filled], *(values[filled] / counts[filled] for values in sums)])


def calibration_error(bins: np.ndarray) -> float:
    return float(np.average(np.abs(bins[:, 1] - bins[:, 2]), weights=bins[:, 0]))


def squared_errors(
    task: str, outcomes: np.ndarray, targets: np.ndarray, balanced: bool = False
) -> np.ndarray:
    """Each image's Brier score or, for regression, its squared error in units of the targets' variance.

    `balanced` weights them as --balance weights the loss.
    """
    if task == CLASSIFICATION:
        weights = 1 / np.bincount(targets)[targets] if balanced else np.ones(1)
        return outcomes["brier"] * (weights / weights.mean())
    if task == MULTILABEL:
        present = targets.sum(axis=0)
        of_presence = (len(targets) - present).clip(1) / present.clip(1) if balanced else 1
        errors = np.square(probabilities_of(task, outcomes) - targets)
        return (errors * np.where(targets > 0, of_presence, 1)).sum(axis=1)
    return (np.square(outcomes - targets) / np.where(np.ptp(targets, axis=0), targets.var(axis=0), 1)).sum(1)


def _classification(outcomes: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Balanced accuracy is the mean recall of the classes that the split has."""
    _, hits, true, predicted = class_counts(CLASSIFICATION, outcomes, labels)
    figures = {
        "top1": np.mean(outcomes["place"] == 0),
        "top5": np.mean(outcomes["place"] < 5),
        "balanced_accuracy": np.mean(hits[true > 0] / true[true > 0]),
        "macro_f1": np.mean(2 * hits / (true + predicted)),
    }
    negatives, positives = (np.sort(outcomes["margin"][labels == label]) for label in (0, 1))
    if len(negatives) and len(positives) and not np.isnan(positives[0]):
        beaten = (
            np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
        ) / 2
        figures["auroc"] = beaten.mean() / len(negatives)
    return figures


def _multilabel(logits: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """A label that no image of the split has is left out of mAP."""
    _, hits, true, predicted = class_counts(MULTILABEL, logits, targets)
    precisions = [average_precision(*pair) for pair in zip(logits.T, targets.T, strict=True) if pair[1].any()]
    return {
        "map": np.mean(precisions or [0.0]),
        "macro_f1": np.sum(2 * hits / (true + predicted)) / max(1, len(hits)),
        "micro_f1": 2 * hits.sum() / max(1, true.sum() + predicted.sum()),
    }


def _regression(values: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Means over the targets. R² of a target that does not vary is 0, unless it is predicted exactly."""
    errors = values.astype(np.float64) - targets
    squared, variance = np.square(errors).mean(axis=0), targets.astype(np.float64).var(axis=0)
    unexplained = np.divide(squared, variance, out=(squared > 0).astype(float), where=variance > 0)
    return {"mae": np.abs(errors).mean(), "rmse": np.sqrt(squared).mean(), "r2": 1 - unexplained.mean()}
