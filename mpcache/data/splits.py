"""Holding out a validation split from the training images.

Related images move together, as one unit. Units keep the side that they had
before; new ones are taken in a seeded order and go to validation while that brings their classes closer
to the wanted fraction. Every class keeps a training image.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import xxhash

from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.groups import describe_groups, related_sets, with_guessed_groups
from mpcache.errors import shortlist
from mpcache.runtime.progress import log
from mpcache.tasks import Task

# Of the wanted number of validation images.
ENOUGH = 0.75
TOO_FEW = 0.25


@dataclass(frozen=True, kw_only=True)
class HoldOut:
    fraction: float = 0.2
    seed: int = 0


def make_folds(items: list[Item], count: int) -> list[list[Item]]:
    """Deal the units out into folds, class by class."""
    units = sorted(related_sets(items), key=lambda unit: (unit[0].label, min(item.content for item in unit)))
    return [[item for unit in units[fold::count] for item in unit] for fold in range(count)]


def assign_splits(dataset: Dataset, hold_out: HoldOut, earlier: Iterable[Item] = ()) -> Dataset:
    """Give every image a split, `train` by default, and hold out a validation split if there is none."""
    if dataset.is_unlabelled:
        return dataset
    dataset = with_guessed_groups(dataset.with_default_split("train"))
    if hold_out.fraction == 0 or dataset.split("val"):
        return dataset
    pool = dataset.split("train")
    if not dataset.task.has_one_label:
        pool = _labelled_by_rarest_class(pool, dataset.task)
    earlier = [item for item in earlier if item.auto_split]
    held_out, moved = _choose_validation(pool, hold_out, earlier)
    if len(held_out) < TOO_FEW * hold_out.fraction * len(pool) and any(item.lookalike for item in pool):
        # Most classes are one subject. The leak that follows is reported like any other.
        held_out, moved = _choose_validation([item._replace(lookalike=0) for item in pool], hold_out, earlier)
    if moved:
        log.warning(
            "%d validation images moved to training: their group, a copy or a look-alike is in the training "
            "split, or their class has no other training image.",
            moved,
        )
    if pool and not held_out:
        log.warning(
            "No validation split can be held out: each class lies in one image or one group. "
            "To ignore the groups, give --group-column none."
        )
    items = [
        item._replace(split="val" if item.content in held_out else "train", auto_split=True)
        if item.split == "train"
        else item
        for item in dataset.items
    ]
    return replace(dataset, items=items)


def announce_dataset(dataset: Dataset) -> None:
    """This comes before the search for look-alikes, and so leaves out the split that mpcache holds out."""
    if dataset.is_unlabelled:
        log.info("Found %s images.", f"{len(dataset.items):,}")
        return
    given = Counter(item.given_split for item in dataset.items)
    sizes = ", ".join(f"{given[split]:,} {split}" for split in SPLITS if given[split])
    kinds = f"in {len(dataset.classes):,} classes"
    if dataset.quantities:
        kinds = f"for {shortlist(dataset.quantities)}"
    log.info("Layout: %s.", dataset.layout)
    log.info("Found %s %s %s: %s.", f"{len(dataset.items):,}", dataset.noun, kinds, sizes)
    if dataset.pool:
        log.info("Without a label: %s.", shortlist([item.path for item in dataset.pool], 3))
    if dataset.task.has_classes:
        counts = dataset.class_sizes()
        log.info("Classes: %s.", shortlist([f"{name} ({counts[name]:,})" for name in dataset.classes], 8))


def announce_splits(dataset: Dataset, hold_out: HoldOut) -> None:
    if groups := describe_groups(dataset):
        log.info(
            f"Groups: {groups['images']:,} training {dataset.noun} form {groups['count']:,} groups, found by "
            f"{groups['source']}. Each stays on one side wherever {dataset.noun} are held out."
        )
    if held_out := sum(item.auto_split and item.split == "val" for item in dataset.items):
        how = f"stratified, seed {hold_out.seed}"
        if any(item.batch for item in dataset.items):
            how = "of the suggested ones, those that were picked at random"
        log.warning(f"No validation split: {held_out:,} training {dataset.noun} are held out as one ({how}).")


def _labelled_by_rarest_class(items: list[Item], task: Task) -> list[Item]:
    classes = [task.names_in(item.label) for item in items]
    counts = Counter(name for names in classes for name in names)
    rarest = (min(names, key=counts.__getitem__, default="") for names in classes)
    return [item._replace(label=name) for item, name in zip(items, rarest, strict=True)]


def _choose_validation(pool: list[Item], hold_out: HoldOut, earlier: list[Item]) -> tuple[set[bytes], int]:
    """Return the validation images, and the number of earlier ones that are no longer among them."""
    by_content = {item.content: item.split for item in earlier}
    by_path = {item.path: item.split for item in earlier}  # an edited image keeps its side too
    units = [unit for unit in related_sets(pool) if not any(item.is_chosen for item in unit)]
    # The random picks of `suggest` are a fair sample only if all are held out, even a class's only image.
    drawn = {item.content for unit in units if all(item.batch for item in unit) for item in unit}
    units = [unit for unit in units if unit[0].content not in drawn]
    pool = [item for unit in units for item in unit]
    units.sort(key=lambda unit: xxhash.xxh3_64_intdigest(min(item.content for item in unit), hold_out.seed))
    sizes = Counter(item.label for item in pool)
    wanted = {label: max(1.0, size * hold_out.fraction) for label, size in sizes.items()}
    taken: Counter[str] = Counter()
    chosen: set[bytes] = set()

    def take_if_training_remains(unit: list[Item]) -> bool:
        labels = Counter(item.label for item in unit)
        if any(taken[label] + count >= sizes[label] for label, count in labels.items()):
            return False
        taken.update(labels)
        chosen.update(item.content for item in unit)
        return True

    def gain(unit: list[Item]) -> float:
        labels = Counter(item.label for item in unit)
        return sum(abs(wanted[c] - taken[c]) - abs(wanted[c] - taken[c] - n) for c, n in labels.items())

    new = []
    moved = 0
    for unit in units:
        sides = [by_content.get(item.content) or by_path.get(item.path) for item in unit]
        if not any(sides):
            new.append(unit)
        elif "val" in sides and ("train" in sides or not take_if_training_remains(unit)):
            moved += sides.count("val")
    for unit in new:
        if gain(unit) > 0:
            take_if_training_remains(unit)
    for unit in sorted(new, key=len):  # large groups: some that overshoot are better than little validation
        is_needed = taken.total() < ENOUGH * hold_out.fraction * len(pool)
        if is_needed and not any(taken[item.label] for item in unit):
            take_if_training_remains(unit)
    return chosen | drawn, moved
