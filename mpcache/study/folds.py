"""Cross-validation, for a validation split that has too few subjects to choose or to estimate on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from mpcache.config.training import TrainConfig
from mpcache.data.dataset import Dataset, Item
from mpcache.data.groups import group_numbers, related_sets
from mpcache.data.splits import make_folds
from mpcache.metrics.scores import Scored, estimate, interval
from mpcache.model.torch_model import TorchModel
from mpcache.runs.run import Run
from mpcache.runtime.devices import Hardware
from mpcache.runtime.progress import log, silenced
from mpcache.specs import Json
from mpcache.study.blending import assemble
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

FOLDS = 3
FEW_GROUPS = 100  # in the validation split; with more, nothing is cross-validated


class Member(NamedTuple):
    """A model, or a part of a blend."""

    config: TrainConfig
    searched: Run  # whose choices each fold keeps
    share: float = 1


def has_few_groups(dataset: Dataset) -> bool:
    return group_numbers(dataset.split("val")).max() < FEW_GROUPS


def folds_can_estimate(dataset: Dataset) -> bool:
    """The user's own split may stand for other data, and the picks of `suggest` are no fair sample."""
    is_drawn = all(item.auto_split for item in dataset.split("val"))
    return is_drawn and has_few_groups(dataset) and not any(item.is_chosen for item in dataset.items)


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
            run = assemble([_refitted(member, fold_data, hardware) for member in members], shares, fold_data)
            scores = TorchModel(run, str(hardware.device)).score(held_out, data.cache)
        stages.append(scores.splits["test"].stages)
        order += [rows[item] for item in training if item in fold]
    in_order = np.concatenate(stages)[np.argsort(order)]
    return Scored(data.dataset.task, data.dataset.targets(training), in_order)


class HeldOutInTurn(NamedTuple):
    """A dataset whose validation split has taken in the training images, and the outcomes on that split."""

    dataset: Dataset
    scored: Scored

    @classmethod
    def of(cls, dataset: Dataset, on_validation: Scored, on_folds: Scored) -> Self:
        training = dataset.split("train")
        is_judged = ~_are_sole_subjects(training, dataset)
        judged = [item._replace(split="val") for item in compress(training, is_judged)]
        items = [*dataset.split("val"), *judged, *compress(training, ~is_judged), *dataset.split("test")]
        targets = np.concatenate([on_validation.targets, on_folds.targets[is_judged]])
        stages = np.concatenate([on_validation.stages, on_folds.stages[is_judged]])
        return cls(replace(dataset, items=items), Scored(dataset.task, targets, stages))

    def as_json(self) -> Json:
        scored = self.scored
        groups = group_numbers(self.dataset.split("val"))
        return {
            "images": len(groups),
            "metrics": scored.metrics,
            "interval": interval(estimate(scored.task, [scored.outcomes], scored.targets, groups)),
            "baseline": scored.baseline,
        }


def would_mislead_without_folds(run: Run, config: TrainConfig, data: TrainingData) -> bool:
    """A dozen subjects can put a figure 20 points off. Only a head on a cache is quick enough for folds."""
    if config.runs_backbone or config.refit is False or "val" in run.record.clean:
        return False
    return data.holds_out_subjects and folds_can_estimate(data.dataset)


def estimate_on_folds(run: Run, trainer: Trainer) -> Dataset:
    """Give the run the validation figures of all its images. Return the dataset that those belong to."""
    dataset = trainer.data.dataset
    on_folds = cross_validate([Member(trainer.config, run)], trainer.data, trainer.hardware)
    in_turn = HeldOutInTurn.of(dataset, run.splits["val"], on_folds)
    facts = in_turn.as_json()
    run.set_outcomes(run.splits | {"val": in_turn.scored}, in_turn.dataset)
    run.record.intervals["val"] = facts["interval"]
    run.record.baseline["val"] = facts["baseline"]
    run.record.warnings.append(
        f"Validation has only {len(related_sets(dataset.split('val')))} groups, so the training images were "
        f"held out in turn too. The val figures are those of all {facts['images']:,}."
    )
    return in_turn.dataset


def _refitted(member: Member, data: TrainingData, hardware: Hardware) -> Run:
    trainer = Trainer(replace(member.config, refit=True), data, hardware)
    trainer.continue_from(member.searched)
    return trainer.train(with_test=False)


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
