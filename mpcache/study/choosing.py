"""The one rule by which models are chosen. The test split has no part in it, if there is a validation split.

Only the models that can predict the most of the data's classes take part. They are ranked by their calibrated
squared error. A slower kind of training, or any rival of a default, takes the lead only if it is ahead by
more than a standard error: frozen heads come first, then tunings from a cache, and then live tunings.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mpcache.config.training import LIVE, TrainConfig
from mpcache.data.dataset import Dataset, Item
from mpcache.data.groups import group_numbers
from mpcache.data.splits import make_folds
from mpcache.metrics.scores import Scored, lead_in_standard_errors
from mpcache.model.torch_model import TorchModel
from mpcache.report.rows import ResultRow
from mpcache.runtime.devices import Hardware
from mpcache.runtime.progress import silenced
from mpcache.study.blending import assemble
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

ENOUGH_LEAD = 1  # in standard errors
CLEAR_LEAD = 2
FOLDS = 3
FEW_GROUPS = 100  # in the validation split; with more, nothing is cross-validated


def choose(
    rows: Sequence[ResultRow],
    classes: Collection[str] = (),
    default: ResultRow | None = None,
    split: str = "val",
) -> ResultRow:
    fewest = min(len(row.missing_classes(classes)) for row in rows)
    able = [row for row in rows if len(row.missing_classes(classes)) == fewest]
    challengers = _best_of_each_kind(able, split)
    leader = default if default and default in able else challengers[0]
    for challenger in challengers:
        if lead(challenger, leader, split) > ENOUGH_LEAD:
            leader = challenger
    return leader


def has_few_images(dataset: Dataset) -> bool:
    return group_numbers(dataset.split("val")).max() < FEW_GROUPS


def in_doubt(rows: Sequence[ResultRow], default: ResultRow) -> list[ResultRow]:
    """The frozen heads to cross-validate: the default and the best, unless that one clearly leads."""
    best = _best_of_each_kind(rows, "val")[0]
    if best is default or not has_few_images(default.dataset) or lead(best, default, "val") > CLEAR_LEAD:
        return []
    return [row for row in (default, best) if row.run.cross_validated is None]


def lead(challenger: ResultRow, leader: ResultRow, split: str) -> float:
    """By how many standard errors the challenger is ahead, image by image."""
    gains = leader.errors(split) - challenger.errors(split)
    items = leader.paired_items(split)
    if leader.run.cross_validated is not None and challenger.run.cross_validated is not None:
        gains = np.concatenate([gains, leader.run.cross_validated - challenger.run.cross_validated])
        items = items + leader.dataset.split("train")
    return lead_in_standard_errors(gains, group_numbers(items))


def cross_validate(
    configs: Sequence[TrainConfig], shares: Sequence[float], data: TrainingData, hardware: Hardware
) -> Scored:
    """Each training image's outcome, from a model or a blend that was trained on the other folds."""
    training = data.dataset.split("train")
    rows = {item: row for row, item in enumerate(training)}
    order = []
    stages = []
    for fold in map(set, filter(None, make_folds(training, FOLDS))):
        fold_data = data.with_dataset(_with_test_split(data.dataset, fold))
        run = assemble(
            [Trainer(config, fold_data, hardware).trial() for config in configs], shares, fold_data
        )
        held_out = replace(data.dataset, items=fold_data.dataset.split("test"), skipped=[])
        with silenced():
            stages.append(
                TorchModel(run, str(hardware.device)).score(held_out, data.cache).splits["test"].stages
            )
        order += [rows[item] for item in training if item in fold]
    return Scored(
        data.dataset.task, data.dataset.targets(training), np.concatenate(stages)[np.argsort(order)]
    )


def _with_test_split(dataset: Dataset, held_out: set[Item]) -> Dataset:
    """The real test split is hidden, but its classes keep their places."""
    items = []
    for item in dataset.items:
        if item in held_out:
            item = item._replace(split="test")
        elif item.split == "test":
            item = item._replace(split="")
        items.append(item)
    return replace(dataset, items=items)


def _best_of_each_kind(rows: Sequence[ResultRow], split: str) -> list[ResultRow]:
    """From the quickest kind of training to the slowest. Of equals, the first wins."""
    kinds: dict[tuple[bool, bool], list[ResultRow]] = {}
    for row in rows:
        is_tuned = row.run.tuning is not None
        kinds.setdefault((is_tuned, is_tuned and row.run.record.mode == LIVE), []).append(row)
    return [min(kinds[kind], key=lambda row: row.errors(split).mean()) for kind in sorted(kinds)]
