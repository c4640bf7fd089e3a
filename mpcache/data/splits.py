"""Holding out a validation split from the training images.

Images that share a group or their bytes move together, as one unit. Units keep the side that they had
before; new ones are taken in a seeded order and go to validation while that brings their classes closer
to the wanted fraction. Every class keeps a training image.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from mpcache.data.dataset import Dataset, Item
from mpcache.errors import shortlist
from mpcache.runtime.progress import log
from mpcache.tasks import Task


@dataclass(frozen=True, kw_only=True)
class HoldOut:
    fraction: float = 0.2
    seed: int = 0


def group_key(item: Item) -> str:
    """Return the group without letter case. A needless merge is harmless, but a missed one is a leak."""
    return item.group.casefold()


def group_numbers(items: Iterable[Item]) -> np.ndarray:
    """Number the independent draws from 0. Images of one group, and copies of a file, are one draw."""
    numbers: dict[str | bytes, int] = {}
    return np.array([numbers.setdefault(group_key(item) or item.content, len(numbers)) for item in items])


def make_folds(items: list[Item], count: int) -> list[list[Item]]:
    """Deal the units out into folds, class by class."""
    units = sorted(_units(items), key=lambda unit: (unit[0].label, min(item.content for item in unit)))
    return [[item for unit in units[fold::count] for item in unit] for fold in range(count)]


def assign_splits(dataset: Dataset, hold_out: HoldOut, earlier: Iterable[Item] = ()) -> Dataset:
    """Give every image a split, `train` by default, and hold out a validation split if there is none."""
    if dataset.is_unlabelled:
        return dataset
    dataset = dataset.with_default_split("train")
    if hold_out.fraction == 0 or dataset.split("val"):
        return dataset
    pool = dataset.split("train")
    if not dataset.task.has_one_label:
        pool = _labelled_by_rarest_class(pool, dataset.task)
    held_out = _choose_validation(pool, hold_out, [item for item in earlier if item.auto_split])
    items = [
        item._replace(split="val" if item.content in held_out else "train", auto_split=True)
        if item.split == "train"
        else item
        for item in dataset.items
    ]
    return replace(dataset, items=items)


def announce_splits(dataset: Dataset, hold_out: HoldOut) -> None:
    if dataset.is_unlabelled:
        log.info("Found %s images.", f"{len(dataset.items):,}")
        return
    sizes = ", ".join(f"{size:,} {split}" for split, size in dataset.split_sizes.items())
    kinds = f"in {len(dataset.classes):,} classes"
    if dataset.quantities:
        kinds = f"for {shortlist(dataset.quantities)}"
    log.info("Layout: %s.", dataset.layout)
    log.info("Found %s %s %s: %s.", f"{len(dataset.items):,}", dataset.noun, kinds, sizes)
    if dataset.task.has_classes:
        counts = dataset.class_sizes()
        log.info("Classes: %s.", shortlist([f"{name} ({counts[name]:,})" for name in dataset.classes], 8))
    if held_out := sum(item.auto_split and item.split == "val" for item in dataset.items):
        log.warning(
            f"No validation split: {held_out:,} training {dataset.noun} are held out as one "
            f"(stratified, seed {hold_out.seed})."
        )


def _labelled_by_rarest_class(items: list[Item], task: Task) -> list[Item]:
    classes = [task.names_in(item.label) for item in items]
    counts = Counter(name for names in classes for name in names)
    rarest = (min(names, key=counts.__getitem__, default="") for names in classes)
    return [item._replace(label=name) for item, name in zip(items, rarest, strict=True)]


def _units(pool: list[Item]) -> list[list[Item]]:
    parent: dict[str | bytes, str | bytes] = {}

    def find(key: str | bytes) -> str | bytes:
        while key in parent:
            parent[key] = parent.get(parent[key], parent[key])
            key = parent[key]
        return key

    for item in pool:
        if item.group and find(item.content) != find(group_key(item)):
            parent[find(item.content)] = find(group_key(item))
    units = defaultdict(list)
    for item in pool:
        units[find(item.content)].append(item)
    return list(units.values())


def _choose_validation(pool: list[Item], hold_out: HoldOut, earlier: list[Item]) -> set[bytes]:
    by_content = {item.content: item.split for item in earlier}
    by_path = {item.path: item.split for item in earlier}  # an edited image keeps its side too
    units = _units(pool)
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
    if moved:
        log.warning(
            "%d validation images moved to training: their group or a copy of them is in the training "
            "split, or their class has no other training image.",
            moved,
        )
    for unit in new:
        if gain(unit) > 0:
            take_if_training_remains(unit)
    if not chosen:  # a few large groups: one that overshoots is better than no validation
        for unit in sorted(new, key=len):
            if take_if_training_remains(unit):
                break
    if pool and not chosen:
        log.warning(
            "No validation split can be held out: each class lies in one image or one group. "
            "To ignore a table's group column, give --group-column none."
        )
    return chosen
