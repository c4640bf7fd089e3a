"""The first pass over the files: hash each one, and set aside those that are plainly unreadable."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import xxhash

from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.decoding import check_header, decode
from mpcache.data.formats import UnreadableImageError
from mpcache.data.image_files import checked_status, read_image
from mpcache.errors import MpcacheError
from mpcache.progress import log, progress
from mpcache.specs import PixelRule

READERS = 8  # threads, which hide the latency of network storage
FILES_PER_TASK = 128
SKIPS_NAMED = 20


class MisfitImageError(MpcacheError):
    """A sound image that needs other settings."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def content_hash(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A file that cannot be opened is unreadable; a fault of the settings gets the file's name."""
    try:
        yield
    except OSError as error:
        raise UnreadableImageError(error.strerror or str(error)) from None
    except UnreadableImageError:
        raise
    except MpcacheError as error:
        raise MisfitImageError(path, str(error)) from None


def survey(
    dataset: Dataset, rule: PixelRule, earlier: Dataset | None = None, *, decodes: bool = False
) -> Dataset:
    """The dataset with content hashes. Files that are untouched since `earlier` are not read again.

    Only headers are checked, unless it `decodes`.
    """
    known = {item.path: item for item in earlier.items} if earlier else {}
    suspect = {skip.path for skip in earlier.skipped} if earlier else set()

    def examine(item: Item) -> Item | Skipped:
        path = dataset.root / item.path
        try:
            with reading(path):
                status = checked_status(path)
                # Tools restore the modification time, but none can restore the change time.
                facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
                stamp = xxhash.xxh3_64_intdigest(repr(facts).encode())
                if item.path in known and known[item.path].stamp == stamp:
                    return item._replace(content=known[item.path].content, stamp=stamp)
                data = read_image(path)
                (decode if decodes or item.path in suspect else check_header)(data, rule)
                return item._replace(content=content_hash(data), stamp=stamp)
        except UnreadableImageError as error:
            return Skipped(item.path, str(error))

    def examine_from(start: int) -> list[Item | Skipped]:
        return [examine(item) for item in dataset.items[start : start + FILES_PER_TASK]]

    surveyed = replace(dataset, items=[], skipped=list(dataset.skipped))
    with ThreadPoolExecutor(READERS) as pool, progress("Checking files", len(dataset.items)) as advance:
        for outcomes in pool.map(examine_from, range(0, len(dataset.items), FILES_PER_TASK)):
            surveyed.items += [outcome for outcome in outcomes if isinstance(outcome, Item)]
            surveyed.skipped += [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
            advance(len(outcomes))
    return surveyed


def refuse_skipped(root: Path, skipped: list[Skipped], *, strict: bool, any_left: bool) -> None:
    """Skipping is an error under --strict, and when it leaves nothing."""
    if skipped and (strict or not any_left):
        remedy = (
            "Mend or remove such files, or leave out --strict to skip them."
            if any_left
            else "No image is left. If a table's paths start from another folder, give it with --root."
        )
        others = f" ({len(skipped) - 1:,} more cannot be used either)" if len(skipped) > 1 else ""
        raise MpcacheError(f"{root / skipped[0].path}: {skipped[0].reason}{others}. {remedy}")


def report_skipped(skipped: list[Skipped]) -> None:
    for path, reason in skipped[:SKIPS_NAMED]:
        log.warning("Skipped %s: %s.", path, reason)
    if len(skipped) > SKIPS_NAMED:
        log.warning("Skipped %s files in all; --json lists them.", f"{len(skipped):,}")
