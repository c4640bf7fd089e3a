"""95% intervals for a split's headline figure, and for the difference between two models on that split.

They allow for which images happened to be drawn. Images of one group, such as a patient, are one draw.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from mpcache.specs import CLASSIFICATION, MULTILABEL, REGRESSION
from mpcache.training.metrics import metrics_of

JACKKNIFE_BLOCKS = 50


class Estimate(NamedTuple):
    """A figure, as the mean of `parts`. Those of different groups are independent."""

    task: str
    value: float
    parts: np.ndarray
    groups: np.ndarray  # numbered from 0, one for each part


def estimate(task: str, trials: Sequence[np.ndarray], targets: np.ndarray, groups: np.ndarray) -> Estimate:
    """The mean over the trials, each of which is a model's outcomes."""
    if task == MULTILABEL:
        return _jackknifed_map(trials, targets, groups)
    if task == CLASSIFICATION:
        parts = np.mean([outcomes["place"] == 0 for outcomes in trials], axis=0)
    else:
        parts = np.mean([np.abs(values - targets.astype(float)).mean(axis=1) for values in trials], axis=0)
    return Estimate(task, float(parts.mean()), parts, groups)


def interval(figure: Estimate) -> list[float] | None:
    """None where a single group leaves no way to tell."""
    count = figure.groups.max() + 1
    if count < 2:
        return None
    variance, quantile = _variance_of_mean(figure.parts, figure.groups), _quantile(count)
    value, margin = figure.value, quantile * math.sqrt(variance)
    if figure.task != CLASSIFICATION:
        return [max(0.0, value - margin), min(1.0 if figure.task == MULTILABEL else math.inf, value + margin)]
    # Wilson's interval, for as many independent images as would give this variance.
    size = np.clip(value * (1 - value) / variance, count, len(figure.parts)) if variance else count
    prior = quantile**2 / size
    margin = math.sqrt(prior * value * (1 - value) + prior**2 / 4)
    return [float(np.clip((value + prior / 2 + side * margin) / (1 + prior), 0, 1)) for side in (-1, 1)]


def difference_interval(figure: Estimate, reference: Estimate) -> list[float] | None:
    """Paired: images on which both models agree add no noise."""
    count, groups = figure.groups.max() + 1, figure.groups
    if count < 2:
        return None
    parts, centre = figure.parts - reference.parts, figure.value - reference.value
    if figure.task == CLASSIFICATION:  # Bonett and Price: one more win and one more loss
        parts, groups = np.append(parts, [1, -1]), np.append(groups, [count, count + 1])
        centre = parts.mean()
    margin = _quantile(count) * math.sqrt(_variance_of_mean(parts, groups))
    limit = math.inf if figure.task == REGRESSION else 1.0  # two shares cannot differ by more
    return [max(-limit, float(centre - margin)), min(limit, float(centre + margin))]


def _jackknifed_map(trials: Sequence[np.ndarray], targets: np.ndarray, groups: np.ndarray) -> Estimate:
    """mAP is no mean over images, so the parts are the pseudo-values of blocks that are left out in turn."""
    blocks = groups % JACKKNIFE_BLOCKS
    count = blocks.max() + 1

    def figure(kept: np.ndarray) -> float:
        return float(
            np.mean([metrics_of(MULTILABEL, logits[kept], targets[kept])["map"] for logits in trials])
        )

    whole = figure(blocks >= 0)
    parts = [count * whole - (count - 1) * figure(blocks != block) for block in range(count)]
    return Estimate(MULTILABEL, whole, np.array(parts), np.arange(count))


def _variance_of_mean(parts: np.ndarray, groups: np.ndarray) -> float:
    sums = np.bincount(groups, parts - parts.mean())
    return float(np.square(sums).sum() * len(sums) / (len(sums) - 1)) / len(parts) ** 2


def _quantile(groups: int) -> float:
    return float(stdtrit(groups - 1, 0.975))
