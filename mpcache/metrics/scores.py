"""A model's outcomes on a split, and 95% intervals for its headline metric and for differences.

Intervals allow for which images happened to be drawn. Those of one group, such as a patient, are one draw.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpcache.data.dataset import Dataset
from mpcache.tasks.task import UNCHANGED, Answers, Marks, Metrics, Serving, Task

JACKKNIFE_BLOCKS = 50


NORMAL_QUANTILE = 1.96
NEGLIGIBLE_GAIN = 1e-3  # of the error. Rounding can give that much, so evenly that it would look sure.
SERVED, PLAIN, UNCALIBRATED = range(3)  # the stages of an outcome


def staged_outcomes(task: Task, served: np.ndarray, targets: np.ndarray, serving: Serving) -> np.ndarray:
    """Each image's outcome as it is served, without the shift, and without the temperature either."""
    stages = [task.outcomes(served, targets)] * 3
    if task.has_classes and serving != UNCHANGED:
        plain = served - np.array(serving.shift, np.float32)
        if any(serving.shift):
            stages[PLAIN] = task.outcomes(plain, targets)
        plain /= np.array(serving.scale, np.float32)
        stages[UNCALIBRATED] = task.outcomes(plain, targets)
    return np.stack(stages, axis=1)


@dataclass(frozen=True)
class Scored:
    task: Task
    targets: np.ndarray
    stages: np.ndarray  # from `staged_outcomes`

    def __getitem__(self, rows: np.ndarray) -> "Scored":
        return Scored(self.task, self.targets[rows], self.stages[rows])

    @property
    def outcomes(self) -> np.ndarray:
        return self.stages[:, SERVED]

    @property
    def metrics(self) -> Metrics:
        return self.task.metrics(self.outcomes, self.targets)

    @property
    def baseline(self) -> Metrics:
        return self.task.metrics(self.task.commonest_outcomes(self.targets), self.targets)

    def metrics_on(self, dataset: Dataset, split: str, classes: list[str]) -> Metrics:
        """The task's metrics, and any that this dataset has of its own."""
        return self.metrics | dataset.benchmark_metrics(dataset.split(split), self.outcomes, classes)

    def by_target(self, names: list[str]) -> dict[str, Metrics] | None:
        return self.task.metrics_by_target(names, self.outcomes, self.targets)

    def squared_errors(self, balanced: bool) -> np.ndarray:
        """A shift to rare classes is a way to decide, and is not held against a model."""
        return self.task.squared_errors(self.stages[:, PLAIN], self.targets, balanced)

    @property
    def answers(self) -> Answers:
        return self.task.answers(self.outcomes, self.targets)

    def reliability(self) -> dict[str, np.ndarray]:
        stages = {"before": self.stages[:, UNCALIBRATED], "after": self.outcomes}
        return {stage: self.task.reliability(outcomes, self.targets) for stage, outcomes in stages.items()}


def calibration_error(bins: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, from the rows of `reliability`."""
    return float(np.average(np.abs(bins[:, 1] - bins[:, 2]), weights=bins[:, 0]))


class Estimate(NamedTuple):
    """A metric and the `parts` whose mean estimates it. Parts of different groups are independent."""

    task: Task
    value: float
    parts: np.ndarray
    groups: np.ndarray  # numbered from 0, one for each part


def estimate(task: Task, trials: Sequence[np.ndarray], targets: np.ndarray, groups: np.ndarray) -> Estimate:
    """Estimate the headline metric, averaged over the trials. Each trial is one model's outcomes."""
    by_image = [task.image_metrics(outcomes, targets) for outcomes in trials]
    if by_image[0] is None:
        return _jackknifed(task, trials, targets, groups)
    parts = np.array(by_image).mean(axis=0)
    return Estimate(task, float(parts.mean()), parts, groups)


def interval(metric: Estimate) -> list[float] | None:
    """Return the metric's 95% interval, or None if there is only one group."""
    count = metric.groups.max() + 1
    if count < 2:
        return None
    variance = variance_of_mean(metric.parts, metric.groups)
    quantile = _quantile(count)
    value = metric.value
    margin = quantile * math.sqrt(variance)
    if not metric.task.has_one_label:
        return [max(0.0, value - margin), min(1.0 if metric.task.has_classes else math.inf, value + margin)]
    return _wilson(value, variance, count, len(metric.parts), quantile).tolist()


def class_intervals(marks: Marks, groups: np.ndarray) -> dict[int, tuple[float, float, int]]:
    """For each class, the 95% interval of its share of hits, and the number of groups that it rests on."""
    classes, members = np.unique(marks.classes, return_inverse=True)
    pairs, cells = np.unique(members * len(groups) + groups[marks.images], return_inverse=True)
    sizes = np.bincount(members)
    shares = np.bincount(members, marks.are_hits) / sizes
    deviations = np.bincount(cells, marks.are_hits - shares[members])
    counts = np.bincount(pairs // len(groups))
    variances = np.bincount(pairs // len(groups), deviations**2) / sizes**2
    lows, highs = _wilson(shares, variances, counts, sizes, NORMAL_QUANTILE).tolist()
    return dict(zip(classes.tolist(), zip(lows, highs, counts.tolist(), strict=True), strict=True))


def _wilson(share: Any, variance: Any, groups: Any, images: Any, quantile: float) -> np.ndarray:
    """Wilson's interval, for as many independent images as would give this variance."""
    size = np.where(variance > 0, share * (1 - share) / np.maximum(variance, 1e-300), 0).clip(groups, images)
    prior = quantile**2 / size
    margin = np.sqrt(prior * share * (1 - share) + prior**2 / 4)
    low, high = ((share + prior / 2 + side * margin) / (1 + prior) for side in (-1, 1))
    return np.array([np.clip(low, 0, share), np.clip(high, share, 1)])  # rounding could leave out 0 or 1


def difference_interval(metric: Estimate, reference: Estimate) -> list[float] | None:
    """Return the paired 95% interval of the difference. Images on which both models agree add no noise."""
    count = metric.groups.max() + 1
    groups = metric.groups
    if count < 2:
        return None
    parts = metric.parts - reference.parts
    centre = metric.value - reference.value
    if metric.task.has_one_label:  # Bonett and Price: one more win and one more loss
        parts = np.append(parts, [1, -1])
        groups = np.append(groups, [count, count + 1])
        centre = parts.mean()
    margin = _quantile(count) * math.sqrt(variance_of_mean(parts, groups))
    limit = 1.0 if metric.task.has_classes else math.inf  # two shares cannot differ by more
    return [max(-limit, float(centre - margin)), min(limit, float(centre + margin))]


def _jackknifed(
    task: Task, trials: Sequence[np.ndarray], targets: np.ndarray, groups: np.ndarray
) -> Estimate:
    """Estimate a metric that is not a mean over images, such as mAP, by leaving out blocks in turn."""
    blocks = groups % JACKKNIFE_BLOCKS
    count = blocks.max() + 1

    def metric(kept: np.ndarray) -> float:
        return float(np.mean([task.metrics(logits[kept], targets[kept])[task.headline] for logits in trials]))

    whole = metric(blocks >= 0)
    parts = [count * whole - (count - 1) * metric(blocks != block) for block in range(count)]
    return Estimate(task, whole, np.array(parts), np.arange(count))


def lead_in_standard_errors(errors: np.ndarray, of_rival: np.ndarray, groups: np.ndarray) -> float:
    """How far a rival's errors on the same images lie below these."""
    gains = errors - of_rival
    if abs(gains.mean()) <= NEGLIGIBLE_GAIN * errors.mean():
        return 0.0
    if groups.max() == 0:  # one group says nothing about the spread, so its images have to
        groups = np.arange(len(groups))
    variance = variance_of_mean(gains, groups) if len(groups) > 1 else 0.0
    return float(gains.mean()) / math.sqrt(variance) if variance else 0.0


def variance_of_mean(parts: np.ndarray, groups: np.ndarray) -> float:
    sums = np.bincount(groups, parts - parts.mean())
    return float(np.square(sums).sum() * len(sums) / (len(sums) - 1)) / len(parts) ** 2


def _quantile(groups: int) -> float:
    from scipy.special import stdtrit  # `info` loads a run, and starts sooner without

    return float(stdtrit(groups - 1, 0.975))
