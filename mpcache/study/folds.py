"""Cross-validation, for a validation split that has too few subjects to choose or to estimate on."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from mpcache.config.training import TrainConfig
from mpcache.data.dataset import Dataset, Item
from mpcache.data.groups import group_numbers, related_sets
from mpcache.data.splits import make_folds
from mpcache.errors import shortlist
from mpcache.metrics.scores import Scored, estimate, interval
from mpcache.model.torch_model import TorchModel
from mpcache.report.rows import ResultRow
from mpcache.runs.run import Run
from mpcache.runtime.devices import Hardware
from mpcache.runtime.progress import log, silenced
from mpcache.study.blending import assemble
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

FOLDS = 3
FEW_GROUPS = 100  # in the validation split; with more, nothing is cross-validated


class Member(NamedTuple):
    """A model, or a part of a blend."""

    config: TrainConfig
    load: Callable[[], TrainingData]  # a tuning changes its backbone, so each fold needs another
    searched: Run  # whose choices each fold keeps
    share: float = 1


def has_few_groups(dataset: Dataset) -> bool:
    return group_numbers(dataset.split("val")).max() < FEW_GROUPS


def folds_can_estimate(dataset: Dataset) -> bool:
    """The user's own split may stand for other data, and the picks of `suggest` are no fair sample."""
    if not all(item.auto_split for item in dataset.split("val")):
        return False
    if any(item.is_chosen for item in dataset.items) or not has_few_groups(dataset):
        return False
    training = dataset.split("train")
    labels = Counter(item.label for item in training)
    left = (labels - Counter(item.label for item in fold) for fold in make_folds(training, FOLDS))
    return all(len(learned) > 1 for learned in left)


def cross_validate(members: Sequence[Member], data: TrainingData, hardware: Hardware) -> Scored:
    """Each training image's outcome, from a model that was refitted on the other folds and on validation."""
    training = data.dataset.split("train")
    rows = {item: row for row, item in enumerate(training)}
    shares = [member.share for member in members]
    order = []
    stages = []
    for number, fold in enumerate(map(set, filter(None, make_folds(training, FOLDS))), 1):
        log.info("Holding out fold %d of %d.", number, FOLDS)
        fold_data = data.with_dataset(_with_test_split(data.dataset, fold))
        held_out = replace(data.dataset, items=fold_data.dataset.split("test"), skipped=[])
        with silenced():
            runs = [_refitted(member, fold_data.dataset, hardware) for member in members]
            run = assemble(runs, shares, fold_data)
            scores = TorchModel(run, str(hardware.device)).score(held_out, data.cache)
        stages.append(scores.splits["test"].stages)
        order += [rows[item] for item in training if item in fold]
    in_order = np.concatenate(stages)[np.argsort(order)]
    return Scored(data.dataset.task, data.dataset.targets(training), in_order)


def held_out_in_turn(row: ResultRow, on_folds: Scored) -> ResultRow:
    """The row's results, as if validation also held the training images, with their outcomes `on_folds`."""
    dataset = row.dataset
    training = dataset.split("train")
    is_judged = ~_are_sole_subjects(training, dataset)
    judged = dataset.split("val") + [item._replace(split="val") for item in compress(training, is_judged)]
    pooled = replace(dataset, items=[*judged, *compress(training, ~is_judged), *dataset.split("test")])
    on_validation = row.run.splits["val"]
    targets = np.concatenate([on_validation.targets, on_folds.targets[is_judged]])
    scored = Scored(dataset.task, targets, np.concatenate([on_validation.stages, on_folds.stages[is_judged]]))
    run = replace(row.run, record=deepcopy(row.run.record))
    run.set_outcomes(run.splits | {"val": scored}, pooled)
    headline = estimate(scored.task, [scored.outcomes], targets, group_numbers(judged))
    run.record.intervals["val"] = interval(headline)
    run.record.baseline["val"] = scored.baseline
    return ResultRow(row.cache, pooled, [run], sizes_in_training=dataset.split_sizes)


def would_mislead_without_folds(run: Run, config: TrainConfig, data: TrainingData) -> bool:
    """A dozen subjects can put a figure 20 points off. Only a head on a cache is quick enough for folds."""
    if config.runs_backbone or config.refit is False or "val" in run.record.clean:
        return False
    return data.holds_out_subjects and folds_can_estimate(data.dataset)


def estimate_on_folds(row: ResultRow, trainer: Trainer) -> ResultRow:
    """Cross-validate the run that a trainer has just made."""
    member = Member(trainer.config, lambda: trainer.data, row.run)
    in_turn = held_out_in_turn(row, cross_validate([member], trainer.data, trainer.hardware))
    warning = (
        f"Validation has only {len(related_sets(row.dataset.split('val')))} groups, so the training images "
        f"were held out in turn too. The val figures are from {len(in_turn.dataset.split('val')):,} images"
    )
    if unjudged := in_turn.dataset.class_sizes("train"):
        warning += f", without the classes that have one subject: {shortlist(sorted(unjudged))}"
    in_turn.run.record.warnings.append(f"{warning}.")
    return in_turn


def _refitted(member: Member, dataset: Dataset, hardware: Hardware) -> Run:
    data = member.load().with_dataset(dataset)
    return Trainer(replace(member.config, refit=True), data, hardware).refit_trial(member.searched)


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


def _are_sole_subjects(training: list[Item], dataset: Dataset) -> np.ndarray:
    """A class of one subject is unknown to the model that lacks it, though not to the one that is shipped."""
    units = related_sets(training + dataset.split("val"))
    subjects = Counter(label for unit in units for label in {item.label for item in unit})
    return np.array([dataset.task.has_one_label and subjects[item.label] == 1 for item in training])
