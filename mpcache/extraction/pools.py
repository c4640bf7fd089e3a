"""Updating a cache that is partly labelled. A source then speaks only for the images that it lists."""

import os
from dataclasses import replace
from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data.containers import exists, is_folder
from mpcache.data.dataset import Dataset, Item
from mpcache.data.labels import unify_labels
from mpcache.data.spelling import without_invisible
from mpcache.data.tables.columns import Columns, plain_name
from mpcache.data.tables.datasets import normal_path
from mpcache.data.tables.reading import open_tables
from mpcache.runtime.progress import log

PICKED = "picked"  # the column by which a table of `suggest` is known
AT_RANDOM = "at random"
FOR_COVERAGE = "for coverage"
EARLIER = "earlier/"


def with_picks(dataset: Dataset, table: Path, earlier: Dataset) -> Dataset:
    """Mark the rows of a table from `suggest` as the next batch, and note which of them were not random."""
    with open_tables(table, Columns()) as tables:
        rows = [{plain_name(name): str(cell) for name, cell in row.items()} for _, row in tables[0].rows()]
    at_random = {
        normal_path(without_invisible(row.get("path", "")))
        for row in rows
        if plain_name(row.get(PICKED, "")) == plain_name(AT_RANDOM)
    }
    batch = 1 + max(item.batch for item in earlier.items)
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


def with_earlier_images(
    dataset: Dataset, earlier: Dataset, config: SourceConfig, *, adds: bool, is_whole: bool
) -> Dataset:
    """Keep the cache's images that the source does not list.

    If the source only `adds` labels or images, all keep their labels. Otherwise only those from `suggest`
    do, unless the source `is_whole`: then it has listed every labelled image, and the others are dropped.
    """
    has_picks = any(item.batch for item in earlier.items)
    has_pool = earlier.is_unlabelled or bool(earlier.pool)
    if not (has_pool or has_picks or adds):
        return dataset
    listed = {item.path: item for item in dataset.everything}
    before = _moved(earlier, dataset)
    if dataset.memory:  # an index says nothing about an image
        before = [item._replace(path=f"{EARLIER}{item.path.removeprefix(EARLIER)}") for item in before]
    known = {item.path for item in before}
    renamed = {item.content: item for item in listed.values() if item.path not in known}
    items = []
    unlisted = []
    matched = set()
    for old in before:
        new = listed.get(old.path) or renamed.pop(old.content, None)
        keeps_label = bool(old.label) and (adds or (bool(old.batch) and not is_whole))
        old = old._replace(split="" if old.auto_split else old.split, auto_split=False, lookalike=0)
        if new:
            matched.add(new.path)
            items.append(_updated(old, new, keeps_label, adds))
        elif keeps_label or not old.label:
            unlisted.append(old)
        elif has_pool and not is_whole:
            unlisted.append(old._replace(label="", split=""))
    items += [item for item in dataset.everything if item.path not in matched]
    kept = _still_there(unlisted, dataset.root)
    merged = dataset.with_everything(items + kept)
    if lost := len({item.path for item in before if item.label} & {item.path for item in merged.pool}):
        log.warning(
            "The source gives no label for %s images that had one, so they now have none.", f"{lost:,}"
        )
    if adds and not merged.is_unlabelled:
        merged = replace(
            merged, task=earlier.task, quantities=earlier.quantities, finds_groups=earlier.finds_groups
        )
        unify_labels(merged, "The table, with the cache's labels,", config)
    return merged


def _updated(old: Item, new: Item, keeps_label: bool, adds: bool) -> Item:
    if keeps_label and not new.label:
        return old._replace(path=new.path, content=new.content, stamp=new.stamp)
    if adds:
        new = new._replace(group=new.group or old.group, split=old.split)
    if new.label and old.label and (old.batch or adds):  # a correction does not change how it was picked
        new = new._replace(batch=old.batch, is_chosen=old.is_chosen)
    return new


def _moved(earlier: Dataset, dataset: Dataset) -> list[Item]:
    """The cache's images, with their paths from the source's root. That may be their own folder, moved."""
    paths = {item.path: item.content for item in dataset.everything}
    is_same_folder = any(paths.get(item.path) == item.content for item in earlier.everything)
    has_moved = is_same_folder and all(exists(dataset.root / item.path) for item in earlier.everything[::100])
    if earlier.root == dataset.root or has_moved or not is_folder(earlier.root):
        return earlier.everything

    def path(item: Item) -> str:
        place = Path(os.path.normpath(earlier.root / item.path))
        return (place.relative_to(dataset.root) if place.is_relative_to(dataset.root) else place).as_posix()

    return [item._replace(path=path(item)) for item in earlier.everything]


def _still_there(items: list[Item], root: Path) -> list[Item]:
    """Drop the deleted ones. If most are missing, they are only on another machine, and all stay."""
    present = [item for item in items if exists(root / item.path)]
    return present if 2 * len(present) >= len(items) else items
