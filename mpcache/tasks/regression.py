"""One or more numbers for each image. A label is a JSON list of them, and a target the same as a row."""

import json
from collections.abc import Sequence

import numpy as np

from mpcache.tasks.task import Metrics, Task


class Regression(Task):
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
        figures = {
            "mae": np.abs(errors).mean(),
            "rmse": np.sqrt(squared).mean(),
            "r2": 1 - unexplained.mean(),
        }
        return {name: float(value) for name, value in figures.items()}

    def metrics_by_target(
        self, names: list[str], outcomes: np.ndarray, targets: np.ndarray
    ) -> dict[str, Metrics]:
        return {name: self.metrics(outcomes[:, [i]], targets[:, [i]]) for i, name in enumerate(names)}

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
