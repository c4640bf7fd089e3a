"""Faults of a dataset: files that cannot be used, and what makes its metrics misleading."""

import errno
import os
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from mpcache.data.dataset import Dataset, Item, Skipped, short_hashes
from mpcache.data.groups import are_related, group_key
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import log

SKIPS_NAMED = 20
FEW_IMAGES = 10
# A class is rare if the others are this many times as large, on average.
RARE_IF_FEW = 3
RARE = 20


def refuse_skipped(dataset: Dataset, skipped: list[Skipped], *, strict: bool, any_left: bool) -> None:
    """Raise an error for skipped files under --strict, or if no image is left."""
    if not skipped or (any_left and not strict):
        return
    path, reason = skipped[0]
    remedy = "No image is left."
    if any_left:
        remedy = "Repair or remove such files, or leave out --strict to skip them."
    elif reason == os.strerror(errno.ENOENT):
        remedy += " If a table's paths start from another folder, give it with --root."
    others = f" ({len(skipped) - 1:,} more cannot be used either)" if len(skipped) > 1 else ""
    raise MpcacheError(f"{dataset.reader.place(path)}: {reason.rstrip('.')}{others}. {remedy}")


def refuse_lost_classes(listed: Dataset, readable: Dataset) -> None:
    """Raise an error if most of a class is unreadable, in all or in training. Metrics would not show it."""
    paths = {item.path for item in readable.items}
    # The items of `listed` are still in their given splits.
    kept = replace(listed, items=[item for item in listed.items if item.path in paths])
    for split in (None, "train"):
        sizes = listed.class_sizes(split)
        left = kept.class_sizes(split)
        lost = [name for name, size in sizes.items() if 2 * left[name] < size]
        if not lost:
            continue
        reasons = dict(readable.skipped)
        of_class = (item.path for item in listed.items if lost[0] in listed.task.names_in(item.label))
        example = next(path for path in of_class if path in reasons)
        counts = [f"{name} ({sizes[name] - left[name]:,} of {sizes[name]:,})" for name in lost]
        raise MpcacheError(
            f"Most {'training ' if split else ''}images of these classes cannot be read: "
            f"{shortlist(counts)}. For example, {listed.reader.place(example)}: "
            f"{reasons[example].rstrip('.')}. Repair those files, or remove them from the dataset."
        )


def report_skipped(skipped: list[Skipped]) -> None:
    for path, reason in skipped[:SKIPS_NAMED]:
        log.warning("Skipped %s: %s.", path, reason)
    if len(skipped) > SKIPS_NAMED:
        log.warning("Skipped %s files in all; --json lists them.", f"{len(skipped):,}")


def dataset_warnings(dataset: Dataset, is_balanced: bool = False) -> list[str]:
    items = dataset.items
    warnings = list(dataset.warnings)
    if leaks := _disagreeing(items, lambda item: item.content, lambda item: item.split):
        pairs = [f"{a.path} ({a.split}) = {b.path} ({b.split})" for a, b in leaks]
        warnings.append(
            f"Identical {dataset.noun} are in different splits, which leaks: {shortlist(pairs, 3)}."
        )
    if conflicts := _disagreeing(items, lambda item: item.content, lambda item: item.label):
        pairs = [f"{a.path} ({a.label}) = {b.path} ({b.label})" for a, b in conflicts]
        warnings.append(f"Identical {dataset.noun} have different labels: {shortlist(pairs, 3)}.")
    if shared := _disagreeing([item for item in items if item.group], group_key, lambda item: item.split):
        groups = [f"{a.group} ({a.split} and {b.split})" for a, b in shared]
        warnings.append(f"Groups are in more than one split, which leaks: {shortlist(groups)}.")
    warnings += related_warnings(dataset)
    if dataset.task.has_one_label and not is_balanced:
        warnings += _rare_classes(dataset)
    return warnings + _odd_classes(dataset) if dataset.task.has_classes else warnings


def related_warnings(dataset: Dataset) -> list[str]:
    training = dataset.split("train")
    contents = {item.content for item in training}
    warnings = []
    for split in ("val", "test"):
        given = dataset.split(split)
        related = are_related(given, training).sum() if given else 0
        if related > sum(item.content in contents for item in given):  # identical ones have their own warning
            warnings.append(
                f"{related:,} of the {len(given):,} {split} {dataset.noun} share a group with training "
                f"{dataset.noun}, or are copies or look-alikes of them, so their figures are optimistic."
            )
    return warnings


def require_validation(dataset: Dataset, source: object) -> None:
    if dataset.split("val"):
        return
    if any(item.auto_split for item in dataset.items):
        raise MpcacheError(
            f"{source} has no {dataset.noun} to spare for a validation split. "
            f"Each class needs two {dataset.noun} or more, which are neither copies nor of one group."
        )
    raise MpcacheError(
        f"{source} has no validation split to choose a head on. Run `mpcache extract` again with "
        "--val-fraction 0.2, which computes no features anew."
    )


def seen_before(items: list[Item], trained_on: np.ndarray, run: str, noun: str) -> list[str]:
    """Return warnings about validation and test images that `run` was trained on."""
    warnings = []
    for split in ("val", "test"):
        hashes = short_hashes(item.content for item in items if item.split == split)
        if seen := np.isin(hashes, trained_on).sum():
            warnings.append(
                f"{run} was trained on {seen:,} of the {len(hashes):,} {split} {noun}, so their figures are "
                "optimistic."
            )
    return warnings


def _rare_classes(dataset: Dataset) -> list[str]:
    sizes = dataset.class_sizes("train")
    total = sizes.total()
    others = len(sizes) - 1
    rare = [
        f"{name} ({count})"
        for name, count in reversed(sizes.most_common())
        if others and (total - count) / others >= count * (RARE_IF_FEW if count <= FEW_IMAGES else RARE)
    ]
    if not rare:
        return []
    return [
        f"These classes have far fewer training {dataset.noun} than the others, and may never be predicted: "
        f"{shortlist(rare)}. Add {dataset.noun}, or train with --balance."
    ]


def _odd_classes(dataset: Dataset) -> list[str]:
    classes = dataset.classes
    trained = dataset.class_sizes("train")
    warnings = []
    unseen = [name for name in classes if name not in trained]
    if trained and unseen:
        warnings.append(f"Classes with no training image cannot be learned: {shortlist(unseen)}.")
    if len(classes) == 1 and dataset.task.has_one_label:
        warnings.append(
            f"There is only one class, {classes[0]}. If the classes lie inside that folder, give it as the "
            "source; if the labels are in a table, give the table."
        )
    return warnings


def _disagreeing(
    items: list[Item], key: Callable[[Item], Hashable], value: Callable[[Item], str]
) -> list[tuple[Item, Item]]:
    """Return one pair of images for each `key` whose images differ in `value`."""
    first: dict[Hashable, Item] = {}
    pairs = {}
    for item in items:
        earlier = first.setdefault(key(item), item)
        if value(earlier) != value(item):
            pairs[key(item)] = (earlier, item)
    return list(pairs.values())
