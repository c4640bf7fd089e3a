"""The first pass over the files: hash each one, and set aside those that are plainly unreadable."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.formats import UnreadableImageError, is_dicom, pillow_settings
from mpcache.data.groups import DICOM, group_source, guessed
from mpcache.data.images.decoding import check_header, decode
from mpcache.data.images.loader import Flaws
from mpcache.data.images.samples import SampleReader, content_hash
from mpcache.data.images.workers import Decoders
from mpcache.runtime.progress import progress
from mpcache.specs import Decoding, Preprocessing

READERS = 8  # threads in each worker, which hide the latency of network storage
TIMED_FILES = 16
SECONDS_WORTH_THREADS = 0.001  # for quick files, threads would double the work
FILES_PER_TASK = 512
LARGE_IMAGE_PIXELS = 30_000_000

_one_at_a_time = threading.Lock()  # a large image in each thread would fill the memory

# These are plain tuples, since named ones take several times as long to pickle.
Check = tuple[str, int | None, bool]  # a file's key, its earlier stamp, and whether to decode it
# Its hash, stamp and patient, whether it is deep, and cut short; or why it is unreadable; None if unchanged.
Finding = tuple[bytes, int, str, bool, bool] | str | None


def scan(
    dataset: Dataset,
    preprocessing: Preprocessing,
    decoders: Decoders,
    earlier: Dataset | None = None,
    *,
    decodes: bool = False,
) -> Dataset:
    """Add content hashes to the dataset. Files that are unchanged since `earlier` are not read again.

    Only headers are checked, unless `decodes` is set.
    """
    known = {item.path: item for item in earlier.everything} if earlier else {}
    suspect = {skip.path for skip in earlier.skipped} if earlier else set()
    # An earlier release, or --group-column none, has not noted the patients.
    knows_patients = not dataset.finds_groups or any(item.lookalike for item in known.values())
    knows_patients |= bool(earlier and earlier.is_unlabelled and dataset.is_unlabelled)
    items = dataset.items
    batches = [items[start : start + FILES_PER_TASK] for start in range(0, len(items), FILES_PER_TASK)]

    def make_check(item: Item) -> Check:
        stamp = known[item.path].stamp if item.path in known and knows_patients else None
        return item.path, stamp, decodes or item.path in suspect

    tasks = (list(map(make_check, batch)) for batch in batches)
    findings = decoders.map(dataset.reader, partial(_examine_all, dataset.reader, preprocessing), tasks)
    scanned = replace(dataset, items=[], skipped=list(dataset.skipped), deep=[])
    flaws = Flaws()
    with progress("Checking files", len(items)) as advance:
        for batch, found in zip(batches, findings, strict=True):
            for item, finding in zip(batch, found, strict=True):
                if isinstance(finding, str):
                    scanned.skipped.append(Skipped(item.path, finding))
                    continue
                content, stamp, patient, is_deep, is_cut_short = finding or _as_before(known[item.path])
                group = item.group or guessed(DICOM, patient if dataset.finds_groups else "")
                scanned.items.append(item._replace(content=content, stamp=stamp, group=group))
                if is_deep:
                    scanned.deep.append(item.path)
                if is_cut_short:
                    flaws.cut_short.add(item.path)
            advance(len(batch))
    scanned.warnings = dataset.warnings + flaws.warnings()
    return scanned


def identified(dataset: Dataset) -> Dataset:
    """Add the hashes and patients of images that are known to be readable, where they lack them."""

    def with_hash(item: Item) -> Item:
        data = dataset.reader.read(item.path)
        patient = check_header(data, Decoding()).patient if is_dicom(data) and dataset.finds_groups else ""
        return item._replace(content=content_hash(data), group=item.group or guessed(DICOM, patient))

    return replace(dataset, items=[item if item.content else with_hash(item) for item in dataset.items])


def with_any_window(preprocessing: Preprocessing) -> Preprocessing:
    """For decoding deep images before their window is chosen. Floats may be refused without one."""
    return replace(preprocessing, window=preprocessing.window or (0.0, 1.0))


def _as_before(item: Item) -> tuple[bytes, int, str, bool, bool]:
    patient = item.group.partition(": ")[2] if group_source(item) == DICOM else ""
    return item.content, item.stamp, patient, False, False


def _examine_all(reader: SampleReader, preprocessing: Preprocessing, checks: list[Check]) -> list[Finding]:
    examine = partial(_examine, reader, preprocessing)
    with pillow_settings(), ThreadPoolExecutor(READERS) as pool:
        started = time.perf_counter()
        first = list(map(examine, checks[:TIMED_FILES]))
        is_slow = time.perf_counter() - started > TIMED_FILES * SECONDS_WORTH_THREADS
        return first + list((pool.map if is_slow else map)(examine, checks[TIMED_FILES:]))


def _examine(reader: SampleReader, preprocessing: Preprocessing, check: Check) -> Finding:
    key, earlier_stamp, decodes = check
    try:
        with reader.reading(key):
            stamp = reader.stamp(key)
            if stamp == earlier_stamp:
                return None
            data = reader.read(key)
            header = check_header(data, preprocessing)
            is_cut_short = False
            if decodes:
                decoding = with_any_window(preprocessing) if header.may_need_window else preprocessing
                with _one_at_a_time if header.pixels > LARGE_IMAGE_PIXELS else nullcontext():
                    is_cut_short = decode(data, decoding).is_cut_short
            return content_hash(data), stamp, header.patient, header.may_need_window, is_cut_short
    except UnreadableImageError as error:
        return str(error)
