"""Files that cannot be used: when that is an error, and how they are reported."""

import errno
import os
from dataclasses import replace

from mpcache.data.dataset import Dataset, Skipped
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log

SKIPS_NAMED = 20


def refuse_skipped(dataset: Dataset, skipped: list[Skipped], *, strict: bool, any_left: bool) -> None:
    """Raise an error for skipped files under --strict, or if no image is left."""
    if skipped and (strict or not any_left):
        remedy = (
            "Repair or remove such files, or leave out --strict to skip them."
            if any_left
            else "No image is left."
        )
        if not any_left and skipped[0].reason == os.strerror(errno.ENOENT):
            remedy += " If a table's paths start from another folder, give it with --root."
        others = f" ({len(skipped) - 1:,} more cannot be used either)" if len(skipped) > 1 else ""
        raise MpcacheError(
            f"{dataset.reader.place(skipped[0].path)}: {skipped[0].reason.rstrip('.')}{others}. {remedy}"
        )


def refuse_lost_classes(listed: Dataset, readable: Dataset) -> None:
    """Raise an error if most of a class is unreadable, in all or in training. Figures would not show it."""
    paths = {item.path for item in readable.items}
    kept = replace(
        listed, items=[item for item in listed.items if item.path in paths]
    )  # in their given splits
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
            f"Most {'training ' if split else ''}images of these classes cannot be read: {some_of(counts)}. "
            f"For example, {listed.reader.place(example)}: {reasons[example].rstrip('.')}. Repair "
            f"those files, "
            "or remove them from the dataset."
        )


def report_skipped(skipped: list[Skipped]) -> None:
    for path, reason in skipped[:SKIPS_NAMED]:
        log.warning("Skipped %s: %s.", path, reason)
    if len(skipped) > SKIPS_NAMED:
        log.warning("Skipped %s files in all; --json lists them.", f"{len(skipped):,}")
