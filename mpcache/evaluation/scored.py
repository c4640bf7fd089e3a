"""One model's outcomes on one split, before and after calibration."""

from dataclasses import dataclass

import numpy as np

from mpcache.data.dataset import Dataset
from mpcache.tasks.task import Answers, Figures, Task


@dataclass(frozen=True)
class Scored:
    task: Task
    targets: np.ndarray
    outcomes: np.ndarray
    uncalibrated: np.ndarray  # the outcomes at a temperature of 1

    @property
    def metrics(self) -> Figures:
        return self.task.metrics(self.outcomes, self.targets)

    def metrics_on(self, dataset: Dataset, split: str, classes: list[str]) -> Figures:
        """The task's metrics, and any that this dataset has of its own."""
        return self.metrics | dataset.own_figures(dataset.split(split), self.outcomes, classes)

    def by_target(self, names: list[str]) -> dict[str, Figures] | None:
        return self.task.metrics_by_target(names, self.outcomes, self.targets)

    def squared_errors(self, balanced: bool) -> np.ndarray:
        return self.task.squared_errors(self.outcomes, self.targets, balanced)

    @property
    def answers(self) -> Answers:
        return self.task.answers(self.outcomes, self.targets)

    def reliability(self) -> dict[str, np.ndarray]:
        stages = {"before": self.uncalibrated, "after": self.outcomes}
        return {stage: self.task.reliability(outcomes, self.targets) for stage, outcomes in stages.items()}


def calibration_error(bins: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, from the rows of `reliability`."""
    return float(np.average(np.abs(bins[:, 1] - bins[:, 2]), weights=bins[:, 0]))
