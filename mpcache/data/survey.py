"""The first pass over the files: hash each one, and set aside those that are plainly unreadable."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.decoding import check_header, decode
from mpcache.data.formats import UnreadableImageError
from mpcache.data.samples import content_hash
from mpcache.progress import progress
from mpcache.specs import PixelRule

READERS = 8  # threads, which hide the latency of network storage
FILES_PER_TASK = 128
LARGE_IMAGE_PIXELS = 30_000_000


def survey(
    dataset: Dataset, rule: PixelRule, earlier: Dataset | None = None, *, decodes: bool = False
) -> Dataset:
    """Add content hashes to the dataset. Files that are unchanged since `earlier` are not read again.

    Only headers are checked, unless `decodes` is set.
    """
    reader = dataset.reader
    known = {item.path: item for item in earlier.items} if earlier else {}
    suspect = {skip.path for skip in earlier.skipped} if earlier else set()

    one_at_a_time = threading.Lock()  # a large image in each thread would fill the memory

    def examine(item: Item) -> Item | Skipped:
        try:
            with reader.reading(item.path):
                stamp = reader.stamp(item.path)
                if item.path in known and known[item.path].stamp == stamp:
                    return item._replace(content=known[item.path].content, stamp=stamp)
                data = reader.read(item.path)
                pixels = check_header(data, rule)
                if decodes or item.path in suspect:
                    with one_at_a_time if pixels > LARGE_IMAGE_PIXELS else nullcontext():
                        decode(data, rule)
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
