"""Carving a validation split out of the training images.

Images that share a group or their bytes move together, as one unit. Units keep the side that they had
before; new ones are taken in a seeded order and go to validation while that brings their classes closer
to the wanted share. Every class keeps a training image.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import xxhash

from mpcache.data.dataset import Dataset, Item
from mpcache.data.targets import strata
from mpcache.errors import require_share, some_of
from mpcache.progress import log
from mpcache.specs import CLASSIFICATION


@dataclass(frozen=True, kw_only=True)
class Carving:
    fraction: float = 0.2
    seed: int = 0

    def __post_init__(self) -> None:
        require_share(val_fraction=self.fraction)


def group_key(item: Item) -> str:
    """Groups are compared without case: a needless merge is harmless, a missed one is a leak."""
    return item.group.casefold()


def assign_splits(dataset: Dataset, carving: Carving, earlier: Iterable[Item] = ()) -> Dataset:
    """Every image with a split. Those without one train; validation is carved if there is none."""
    items = [item if item.split else item._replace(split="train") for item in dataset.items]
    if carving.fraction == 0 or any(item.split == "val" for item in items):
        return replace(dataset, items=items)
    pool = [item for item in items if item.split == "train"]
    if dataset.task != CLASSIFICATION:
        classes = strata(dataset.task, [item.label for item in pool])
        pool = [item._replace(label=name) for item, name in zip(pool, classes, strict=True)]
    held_out = _choose_validation(pool, carving, [item for item in earlier if item.carved])
    items = [
        item._replace(split="val" if item.content in held_out else "train", carved=True)
        if item.split == "train"
        else item
        for item in items
    ]
    return replace(dataset, items=items)


def announce_splits(dataset: Dataset, carving: Carving) -> None:
    sizes = ", ".join(f"{size:,} {split}" for split, size in dataset.split_sizes.items())
    kinds = (
        f"for {some_of(dataset.quantities)}" if dataset.quantities else f"in {len(dataset.classes):,} classes"
    )
    log.info("Found %s images %s: %s.", f"{len(dataset.items):,}", kinds, sizes)
    if carved := sum(item.carved and item.split == "val" for item in dataset.items):
        log.warning(
            "No validation split: %s training images are carved off as one (stratified, seed %d).",
            f"{carved:,}",
            carving.seed,
        )


def _units(pool: list[Item]) -> list[list[Item]]:
    parent: dict[str | bytes, str | bytes] = {}

    def find(key: str | bytes) -> str | bytes:
        while key in parent:
            parent[key] = parent.get(parent[key], parent[key])
            key = parent[key]
        return key

    for item in pool:
        if item.group and (image := find(item.content)) != (group := find(group_key(item))):
            parent[image] = group
    units = defaultdict(list)
    for item in pool:
        units[find(item.content)].append(item)
    return list(units.values())


def _choose_validation(pool: list[Item], carving: Carving, earlier: list[Item]) -> set[bytes]:
    by_content = {item.content: item.split for item in earlier}
    by_path = {item.path: item.split for item in earlier}  # an edited image keeps its side too
    units = _units(pool)
    units.sort(key=lambda unit: xxhash.xxh3_64_intdigest(min(item.content for item in unit), carving.seed))
    sizes = Counter(item.label for item in pool)
    wanted = {label: max(1.0, size * carving.fraction) for label, size in sizes.items()}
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

    new, moved = [], 0
    for unit in units:
        sides = [by_content.get(item.content) or by_path.get(item.path) for item in unit]
        if not any(sides):
            new.append(unit)
        elif "val" in sides and ("train" in sides or not take_if_training_remains(unit)):
            moved += sides.count("val")
    if moved:
        log.warning(
            "%d validation images moved to training: their group or a copy of them trains, or their "
            "class has no other training image.",
            moved,
        )
    for unit in new:
        if gain(unit) > 0:
            take_if_training_remains(unit)
    if not chosen:  # a few large groups: one that overshoots is better than no validation
        any(take_if_training_remains(unit) for unit in sorted(new, key=len))
    if pool and not chosen:
        log.warning(
            "No validation split can be carved: each class lies in one image or one group. "
            "If a table's group column is not meant as one, give --group-column none."
        )
    return chosen
