"""Updating a cache that is partly labelled. A source then speaks only for the images that it lists."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from mpcache.data.containers import exists, is_folder
from mpcache.data.dataset import Dataset, Item
from mpcache.data.sources import Source
from mpcache.data.spelling import without_invisible
from mpcache.data.tables.columns import Columns, plain_name
from mpcache.data.tables.datasets import normal_path
from mpcache.data.tables.reading import read_records
from mpcache.errors import MpcacheError
from mpcache.runtime.progress import log, silenced

PICKED = "picked"  # the column by which a table of `suggest` is known
AT_RANDOM = "at random"
FOR_COVERAGE = "for coverage"
EARLIER = "earlier/"  # in front of the index of an image that was in memory at an earlier call


class Listed(Enum):
    """What a source lists, and so what it says of the labels that it lacks."""

    PICKS = auto()  # a table from `suggest`: nothing
    POOL = auto()  # images without labels: nothing
    OWN = auto()  # the user's labelled images: only those from `suggest` stay
    AUDITED = auto()  # every label that the cache had then: only those of later rounds stay


def random_picks(source: Source) -> set[str] | None:
    """The paths that a table from `suggest` has picked at random, or None for any other source."""
    if source.memory or source.holds_images or not source.path.is_file():
        return None
    ways: dict[str, set[str]] = defaultdict(set)
    with suppress(MpcacheError), silenced():
        for record in read_records(source.path, Columns(label=PICKED)):
            ways[plain_name(str(record.labels[0]))].add(normal_path(without_invisible(record.path)))
    is_ours = ways.keys() & {plain_name(AT_RANDOM), plain_name(FOR_COVERAGE)}
    return ways[plain_name(AT_RANDOM)] if is_ours else None


def with_picks(dataset: Dataset, at_random: set[str], earlier: Dataset) -> Dataset:
    """Mark the rows of a table from `suggest` as the next batch, and note which of them were not random."""
    batch = 1 + max((item.batch for item in earlier.items), default=0)
    # A spreadsheet saves 007 as 7.
    spellings = {name.lstrip("0") or "0": name for name in earlier.classes if name.isdecimal()}
    spellings |= {name: name for name in earlier.classes}
    items = [
        item._replace(
            label=spellings.get(item.label, item.label),
            batch=batch,
            is_chosen=without_invisible(item.path) not in at_random,
        )
        for item in dataset.items
    ]
    return replace(dataset, items=items)


def with_earlier_images(dataset: Dataset, earlier: Dataset, listed: Listed) -> Dataset:
    """Keep the cache's images that the source does not list, and the labels that it has no say in."""
    adds = listed in (Listed.PICKS, Listed.POOL)
    if not (adds or earlier.is_unlabelled or earlier.is_partly_labelled):
        return dataset
    dataset, before = _from_one_root(dataset, earlier, adds)
    matches = _matches(before, dataset.everything)
    known_batch = max((old.batch for old in matches), default=0) if listed is Listed.AUDITED else 0
    repeats_hold_out = listed is Listed.AUDITED and all(
        old.split == new.split for old, new in matches.items()
    )
    paths = {item.path for item in dataset.everything}
    items = []
    unlisted = []
    lost = 0
    for old in before:
        new = matches.get(old)
        keeps_label = bool(old.label) and (adds or old.batch > known_batch)
        kept = old._replace(split="" if old.auto_split else old.split, auto_split=False, lookalike=0)
        if not keeps_label:
            kept = kept.without_label()
        if new and new.label:
            items.append(_relabelled(old, new, kept.split if adds or repeats_hold_out else new.split))
        elif new:  # another picture under the same name must not get its label
            is_same = keeps_label and new.content == old.content
            items.append(kept._replace(path=new.path, stamp=new.stamp) if is_same else new)
            lost += bool(old.label) and not is_same
        elif old.path not in paths:
            unlisted.append(kept)
            lost += kept.label != old.label
    matched = set(matches.values())
    items += [item for item in dataset.everything if item not in matched]
    if lost:
        log.warning(
            "%s images have lost their label, since they changed or the source gives none.", f"{lost:,}"
        )
    if listed is not Listed.PICKS:
        present = [item for item in unlisted if exists(dataset.root / item.path)]
        # If most are missing, they are only on another machine, or were in memory.
        if not dataset.memory and 2 * (len(unlisted) - len(present)) < len(before):
            unlisted = present
    merged = dataset.with_everything(items + unlisted)
    if adds:
        return replace(
            merged, task=earlier.task, quantities=earlier.quantities, finds_groups=earlier.finds_groups
        )
    return merged


def _relabelled(old: Item, new: Item, split: str) -> Item:
    new = new._replace(split=split, group=new.group or (old.group if new.batch else ""))
    if old.label and (old.batch or new.batch):  # a correction does not change how it was picked
        return new._replace(batch=old.batch, is_chosen=old.is_chosen)
    return new


def _matches(before: list[Item], listed: list[Item]) -> dict[Item, Item]:
    """Pair the cache's images with the source's. Files get renumbered, so content counts before a name."""
    keys: list[Callable[[Item], Hashable]] = [
        lambda item: (item.path, item.content),
        lambda item: item.content,
        lambda item: item.path,
    ]
    matches: dict[Item, Item] = {}
    for key in keys:
        taken = set(matches.values())
        free = {key(item): item for item in listed if item not in taken}
        for old in before:
            if old not in matches and key(old) in free:
                matches[old] = free.pop(key(old))
    return matches


def _from_one_root(dataset: Dataset, earlier: Dataset, adds: bool) -> tuple[Dataset, list[Item]]:
    """The source, and the cache's images with paths from the same root."""
    before = earlier.everything
    if dataset.memory:  # an index says nothing about an image
        return dataset, [item._replace(path=EARLIER + item.path.removeprefix(EARLIER)) for item in before]
    if earlier.root == dataset.root or not is_folder(earlier.root):
        return dataset, before
    if adds:
        items = _with_root(dataset.everything, dataset.root, earlier.root)
        return replace(dataset.with_everything(items), root=earlier.root), before
    return dataset, _with_root(before, earlier.root, dataset.root)


def _with_root(items: list[Item], old: Path, new: Path) -> list[Item]:
    def path(item: Item) -> str:
        place = Path(os.path.normpath(old / item.path))
        return (place.relative_to(new) if place.is_relative_to(new) else place).as_posix()

    return [item._replace(path=path(item)) for item in items]
