"""Which finished candidate to ship. The test split has no part in this.

Candidates are ranked by their squared error on validation, as in `compare`. The mp head on the last block
is the default. The best frozen head, then the best tuning from the cache, and then the best live tuning
each take the lead only if they are ahead of it by more than a standard error.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpcache.config.training import LIVE, TrainConfig
from mpcache.data.dataset import Dataset, Item
from mpcache.data.splits import folds_of, group_numbers
from mpcache.devices import Hardware
from mpcache.evaluation.intervals import variance_of_mean
from mpcache.experiments.best_model.finished import Finished
from mpcache.report.rows import squared_errors
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

DEFAULT, FALLBACK = "mp", "linear"
ENOUGH_LEAD, CLEAR_LEAD = 1, 2  # in standard errors
FOLDS = 3


def choose(finished: Sequence[Finished], dataset: Dataset) -> Finished:
    leader = default_of(finished)
    for challenger in _best_of_each_kind(finished):
        if lead(challenger, leader, dataset) > ENOUGH_LEAD:
            leader = challenger
    return leader


def default_of(finished: Sequence[Finished]) -> Finished:
    by_name = {one.name: one for one in finished}
    return by_name.get(DEFAULT) or by_name[FALLBACK]


def in_doubt(finished: Sequence[Finished], dataset: Dataset) -> list[Finished]:
    """The frozen heads to cross-validate: the default and the best, unless that one clearly leads."""
    default, best = default_of(finished), _best_of_each_kind(finished)[0]
    if best is default or lead(best, default, dataset) > CLEAR_LEAD:
        return []
    return [one for one in (default, best) if one.cross_validated is None]


def lead(challenger: Finished, leader: Finished, dataset: Dataset) -> float:
    """By how many standard errors the challenger is ahead, image by image."""
    gains, items = leader.validation_errors - challenger.validation_errors, dataset.split("val")
    if leader.cross_validated is not None and challenger.cross_validated is not None:
        gains = np.concatenate([gains, leader.cross_validated - challenger.cross_validated])
        items = items + dataset.split("train")
    groups = group_numbers(items)
    if groups.max() == 0:  # one group says nothing about the spread, so its images have to
        groups = np.arange(len(items))
    variance = variance_of_mean(gains, groups) if len(items) > 1 else 0.0
    return float(gains.mean()) / math.sqrt(variance) if variance else 0.0


def cross_validate(config: TrainConfig, data: TrainingData, hardware: Hardware) -> np.ndarray:
    """Each training image's error, from a model that was trained on the other folds."""
    errors: dict[Item, float] = {}
    for fold in map(set, filter(None, folds_of(data.dataset.split("train"), FOLDS))):
        # The fold stands in for the test split. The real one is hidden, but its classes keep their places.
        splits = (
            "test" if item in fold else "" if item.split == "test" else item.split
            for item in data.dataset.items
        )
        items = [item._replace(split=split) for item, split in zip(data.dataset.items, splits, strict=True)]
        [(run, scored)] = Trainer(
            config, replace(data, dataset=replace(data.dataset, items=items)), hardware
        ).train()
        held_out = (item for item in data.dataset.items if item in fold)
        errors.update(zip(held_out, squared_errors(run, scored["test"]), strict=True))
    return np.array([errors[item] for item in data.dataset.split("train")])


def _best_of_each_kind(finished: Sequence[Finished]) -> list[Finished]:
    """From the quickest kind of training to the slowest."""
    kinds: dict[tuple[bool, bool], list[Finished]] = {}
    for one in finished:
        kinds.setdefault((one.run.tuning is not None, one.run.training["mode"] == LIVE), []).append(one)
    return [min(kinds[kind], key=lambda one: one.validation_errors.mean()) for kind in sorted(kinds)]
