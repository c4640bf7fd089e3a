"""What a model gains by answering only when its confidence reaches a threshold."""

from typing import NamedTuple

import numpy as np

from mpcache.errors import MpcacheError
from mpcache.specs import Json
from mpcache.tasks.task import Answers, Task

WANTED_ACCURACIES = (0.9, 0.95, 0.99)
GRID = 10_000  # a threshold has four decimals, so that it can be typed as it is printed


class Curve(NamedTuple):
    """For each threshold, from the lowest: the fraction of the images answered, and the accuracy on those."""

    thresholds: np.ndarray
    shares: np.ndarray
    accuracies: np.ndarray


def abstention_curve(answers: Answers) -> Curve:
    grid = np.arange(GRID + 1) / GRID
    steps, step_of = np.unique(np.searchsorted(grid, answers.confidence, "right") - 1, return_inverse=True)
    counts = np.bincount(step_of)[::-1].cumsum()[::-1]
    right = np.bincount(step_of, answers.is_right)[::-1].cumsum()[::-1]
    return Curve(grid[steps], counts / len(step_of), right / counts)


def answered(answers: Answers, min_confidence: float) -> Json:
    """The fraction of the images that reach the threshold, and the accuracy on them if there are any."""
    is_right = answers.is_right[answers.confidence.astype(float) >= min_confidence]
    return {
        "images": len(is_right),
        "share": len(is_right) / len(answers.is_right),
        "accuracy": float(is_right.mean()) if len(is_right) else None,
    }


def confidence_thresholds(splits: dict[str, Answers]) -> list[Json]:
    """For each wanted accuracy, the lowest threshold at which validation has it, and each split's result."""
    if "val" not in splits:
        return []
    curve = abstention_curve(splits["val"])
    rows = []
    for wanted in WANTED_ACCURACIES:
        threshold = None
        results = {}
        reached = np.flatnonzero(curve.accuracies >= wanted)
        if len(reached):
            threshold = float(curve.thresholds[reached[0]]) if reached[0] else 0.0
            results = {name: answered(answers, threshold) for name, answers in splits.items()}
        rows.append({"accuracy": wanted, "min_confidence": threshold, "answered": results})
    return rows


def require_usable_threshold(min_confidence: float | None, task: Task) -> None:
    if min_confidence is None:
        return
    if not task.has_classes:
        raise MpcacheError("A regression gives no confidence, so --min-confidence does not apply to it.")
    if not 0 <= min_confidence <= 1:
        raise MpcacheError(
            f"--min-confidence is a probability from 0 to 1, such as 0.9, not {min_confidence}."
        )
