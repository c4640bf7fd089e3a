"""Files that cannot be used: when that is an error, and how they are reported."""

import errno
import os
from pathlib import Path

from mpcache.data.dataset import Skipped
from mpcache.errors import MpcacheError
from mpcache.progress import log

SKIPS_NAMED = 20


def refuse_skipped(root: Path, skipped: list[Skipped], *, strict: bool, any_left: bool) -> None:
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
        raise MpcacheError(f"{root / skipped[0].path}: {skipped[0].reason.rstrip('.')}{others}. {remedy}")


def report_skipped(skipped: list[Skipped]) -> None:
    for path, reason in skipped[:SKIPS_NAMED]:
        log.warning("Skipped %s: %s.", path, reason)
    if len(skipped) > SKIPS_NAMED:
        log.warning("Skipped %s files in all; --json lists them.", f"{len(skipped):,}")
