"""One model's outcomes on one split, before and after calibration."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mpcache.tasks.task import Answers, Figures, Task


@dataclass(frozen=True, kw_only=True)
class Scored:
    task: Task
    targets: np.ndarray
    outcomes: np.ndarray
    uncalibrated: np.ndarray  # the outcomes at a temperature of 1

    @classmethod
    def of_served(cls, task: Task, outputs: np.ndarray, targets: np.ndarray, temperature: float) -> Self:
        """Score outputs that have been divided by this temperature."""
        outcomes, uncalibrated = (task.outcomes(outputs * factor, targets) for factor in (1, temperature))
        return cls(task=task, targets=targets, outcomes=outcomes, uncalibrated=uncalibrated)

    @property
    def metrics(self) -> Figures:
        return self.task.metrics(self.outcomes, self.targets)

    @property
    def answers(self) -> Answers:
        return self.task.answers(self.outcomes, self.targets)

    def reliability(self) -> dict[str, np.ndarray]:
        stages = {"before": self.uncalibrated, "after": self.outcomes}
        return {stage: self.task.reliability(outcomes, self.targets) for stage, outcomes in stages.items()}


def calibration_error(bins: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, from the rows of `reliability`."""
    return float(np.average(np.abs(bins[:, 1] - bins[:, 2]), weights=bins[:, 0]))
