"""95% intervals for a split's headline figure, and for the difference between two models on that split.

They allow for which images happened to be drawn. Images of one group, such as a patient, are one draw.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from mpcache.tasks import Task

JACKKNIFE_BLOCKS = 50


class Estimate(NamedTuple):
    """A figure and the `parts` whose mean estimates it. Parts of different groups are independent."""

    task: Task
    value: float
    parts: np.ndarray
    groups: np.ndarray  # numbered from 0, one for each part


def estimate(task: Task, trials: Sequence[np.ndarray], targets: np.ndarray, groups: np.ndarray) -> Estimate:
    """Estimate the headline figure, averaged over the trials. Each trial is one model's outcomes."""
    by_image = [figures for one in trials if (figures := task.image_figures(one, targets)) is not None]
    if not by_image:
        return _jackknifed(task, trials, targets, groups)
    parts = np.mean(by_image, axis=0)
    return Estimate(task, float(parts.mean()), parts, groups)


def interval(figure: Estimate) -> list[float] | None:
    """Return the figure's 95% interval, or None if there is only one group."""
    count = figure.groups.max() + 1
    if count < 2:
        return None
    variance, quantile = variance_of_mean(figure.parts, figure.groups), _quantile(count)
    value, margin = figure.value, quantile * math.sqrt(variance)
    if not figure.task.has_one_label:
        return [max(0.0, value - margin), min(1.0 if figure.task.has_classes else math.inf, value + margin)]
    # Wilson's interval, for as many independent images as would give this variance.
    size = np.clip(value * (1 - value) / variance, count, len(figure.parts)) if variance else count
    prior = quantile**2 / size
    margin = math.sqrt(prior * value * (1 - value) + prior**2 / 4)
    return [float(np.clip((value + prior / 2 + side * margin) / (1 + prior), 0, 1)) for side in (-1, 1)]


def difference_interval(figure: Estimate, reference: Estimate) -> list[float] | None:
    """Return the paired 95% interval of the difference. Images on which both models agree add no noise."""
    count, groups = figure.groups.max() + 1, figure.groups
    if count < 2:
        return None
    parts, centre = figure.parts - reference.parts, figure.value - reference.value
    if figure.task.has_one_label:  # Bonett and Price: one more win and one more loss
        parts, groups = np.append(parts, [1, -1]), np.append(groups, [count, count + 1])
        centre = parts.mean()
    margin = _quantile(count) * math.sqrt(variance_of_mean(parts, groups))
    limit = 1.0 if figure.task.has_classes else math.inf  # two shares cannot differ by more
    return [max(-limit, float(centre - margin)), min(limit, float(centre + margin))]


def _jackknifed(
    task: Task, trials: Sequence[np.ndarray], targets: np.ndarray, groups: np.ndarray
) -> Estimate:
    """Estimate a figure that is not a mean over images, such as mAP, by leaving out blocks in turn."""
    blocks = groups % JACKKNIFE_BLOCKS
    count = blocks.max() + 1

    def figure(kept: np.ndarray) -> float:
        return float(np.mean([task.metrics(logits[kept], targets[kept])[task.headline] for logits in trials]))

    whole = figure(blocks >= 0)
    parts = [count * whole - (count - 1) * figure(blocks != block) for block in range(count)]
    return Estimate(task, whole, np.array(parts), np.arange(count))


def variance_of_mean(parts: np.ndarray, groups: np.ndarray) -> float:
    sums = np.bincount(groups, parts - parts.mean())
    return float(np.square(sums).sum() * len(sums) / (len(sums) - 1)) / len(parts) ** 2


def _quantile(groups: int) -> float:
    return float(stdtrit(groups - 1, 0.975))
