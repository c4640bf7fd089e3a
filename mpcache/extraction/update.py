"""Bringing a cache's catalog in line with a dataset, before its rows are computed and after.

Only the first rank does this, holding the cache's lock.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mpcache.backbones import checkpoints
from mpcache.backbones.backbone import Backbone
from mpcache.cache.catalog import Catalog, plan, with_rows
from mpcache.cache.layout import Layout
from mpcache.cache.reader import Cache
from mpcache.cache.rows import RowFiles
from mpcache.cache.store import Store, weights_checksum
from mpcache.data.checks import dataset_warnings, refuse_lost_classes, refuse_skipped, related_warnings
from mpcache.data.dataset import Dataset, Skipped
from mpcache.data.splits import announce_dataset
from mpcache.errors import MpcacheError, shortlist
from mpcache.extraction.bases import find_bases
from mpcache.metrics.lookalikes import grouped_dataset
from mpcache.runtime import files
from mpcache.runtime.display import blocks_text
from mpcache.runtime.outputs import refuse_to_delete
from mpcache.runtime.progress import log, warn
from mpcache.specs import BackboneSpec, differences, to_json

TABLE_BYTES_PER_IMAGE = 200
MAX_BLOCK_CHUNK_BYTES = 2**32 - 1  # HDF5's limit
SPACE_REMEDY = "Free some, or make the cache smaller with --dtype compact, --pool 2 or --summary-only."


class Work(NamedTuple):
    catalog: Catalog
    pending: np.ndarray  # the rows that are still to be computed
    warnings: list[str]  # those that have been shown


def begin_update(
    store: Store,
    blank: Catalog,
    earlier: Catalog | None,
    dataset: Dataset,
    backbone: Backbone,
    device: torch.device,
    force: bool,
) -> Work:
    """Write the catalog for this dataset. `blank` has its settings, and no images yet.

    Nothing is changed until every check has passed.
    """
    if earlier and not force:  # a cache never mixes features of two settings
        differing = differences(earlier.layout.fingerprint(), blank.layout.fingerprint())
        if earlier.has_views:
            views = replace(blank.views, count=earlier.views.count)  # more views can be added
            differing += differences({"view": to_json(earlier.views)}, {"view": to_json(views)})
        refuse_other_settings(store.path, earlier.layout.backbone, differing)
    if earlier and is_unrelated(earlier, dataset):
        if not force:
            raise MpcacheError(
                f"{store.path} holds other images, from {earlier.dataset.root}. "
                "Choose another output with -o, or replace it with --force."
            )
        earlier = None
    if earlier:
        layout = replace(earlier.layout, blocks=blank.layout.blocks, depth=blank.layout.depth)
        bases = blank.bases | earlier.bases
        blank = replace(blank, layout=layout, bases=bases, weights_checksum=earlier.weights_checksum)
    _require_storable_chunks(blank.layout)

    weights = None
    if blank.layout.backbone.needs_embedding and not (earlier and store.intact_weights(earlier)):
        weights = checkpoints.serialise(backbone.model)
        blank = replace(blank, weights_checksum=weights_checksum(weights))
    catalog = plan(blank, dataset, earlier)

    missing = catalog.used_rows()
    if earlier:
        row_files = RowFiles(store, earlier)
        row_files.prepare_for_writing()
        missing[: row_files.count] &= ~row_files.written()
    needed = int(missing.sum()) * catalog.layout.row_bytes + len(weights or b"")
    if added_bytes := catalog.layout.row_bytes - (earlier or catalog).layout.row_bytes:  # of new blocks
        needed += int((catalog.used_rows() & ~missing).sum()) * added_bytes
        missing = catalog.used_rows()
    freed = files.size_on_disk(store.local) if earlier is None else 0
    needed += TABLE_BYTES_PER_IMAGE * len(dataset.everything)
    files.require_free_space(store.local, needed - freed, SPACE_REMEDY)
    _announce(store, catalog, missing)
    provisional = related_warnings(catalog.dataset)  # their counts wait for the look-alikes
    warnings = [warning for warning in dataset_warnings(catalog.dataset) if warning not in provisional]
    warn(warnings)
    catalog = replace(catalog, bases=catalog.bases | find_bases(catalog, backbone, device))
    if earlier is None:
        store.require_replaceable()
        store.delete()
        store.write_catalog(catalog, weights)
    elif weights or earlier.stored_images or earlier.encode()[0] != catalog.encode()[0]:
        _report_changes(earlier.dataset, dataset)
        refuse_to_delete(store.path, store.lost_in_update(catalog.layout), "an update")
        store.write_catalog(catalog, weights)
    return Work(catalog, np.flatnonzero(missing), warnings)


def finish_update(store: Store, catalog: Catalog, listed: Dataset, unreadable: dict[bytes, str]) -> Catalog:
    """Take the images that could not be decoded out of the catalog. A refusal leaves the cache incomplete."""
    if not unreadable:
        return catalog
    old = catalog.dataset
    if picked := [item.path for item in old.items if item.batch and item.content in unreadable]:
        raise MpcacheError(
            f"{shortlist(picked, 3)} cannot be read from {old.root}, and only the cache has their labels. "
            "If they have moved, extract their folder again."
        )
    skipped = [Skipped(i.path, unreadable[i.content]) for i in old.everything if i.content in unreadable]
    items, pool = (
        [item for item in part if item.content not in unreadable] for part in (old.items, old.pool)
    )
    dataset = replace(old, items=items, pool=pool, skipped=sorted(old.skipped + skipped))
    catalog = replace(catalog, dataset=dataset)  # their rows stay, unwritten
    refuse_skipped(dataset, dataset.skipped, strict=False, any_left=bool(dataset.items))
    refuse_lost_classes(listed, dataset)
    refuse_to_delete(store.path, store.lost_in_update(catalog.layout), "an update")
    store.write_catalog(catalog, None)
    return catalog


def regroup(store: Store, catalog: Catalog) -> Work:
    """Look-alikes show only in the features, so the validation split is final only once those are there."""
    if not catalog.dataset.needs_lookalikes:
        return Work(catalog, np.empty(0, np.int64), [])
    grouped = grouped_dataset(Cache(store))
    dataset = replace(catalog.dataset, items=grouped.items, false_guesses=grouped.false_guesses)
    catalog = with_rows(catalog, dataset)
    refuse_to_delete(store.path, store.lost_in_update(catalog.layout), "an update")
    store.write_catalog(catalog, None)
    return Work(catalog, np.flatnonzero(catalog.used_rows() & ~RowFiles(store, catalog).written()), [])


def refuse_other_settings(path: Path, backbone: BackboneSpec, differing: list[str]) -> None:
    if differing:
        raise MpcacheError(
            f"{path} was made with other settings (backbone {backbone.name}): its "
            f"{'; '.join(differing[:8])}. Leave those options out to keep the cache's, choose another output "
            "with -o, or replace it with --force."
        )


def catalog_to_resume(store: Store, blank: Catalog, even_if_finished: bool) -> Catalog | None:
    """--force starts afresh, unless the same command left the cache unfinished: then it resumes."""
    store.recover()
    if files.is_vacant(store.local):
        return None
    store.require_replaceable()
    try:
        earlier = store.read_catalog()
        row_files = RowFiles(store, earlier)
    except MpcacheError:
        return None
    is_same = (earlier.hold_out, earlier.views) == (blank.hold_out, blank.views)
    is_same &= earlier.layout.blocks == blank.layout.blocks
    is_same &= not differences(earlier.layout.fingerprint(), blank.layout.fingerprint())
    if not is_same or None in row_files.chunks.values():
        return None
    return earlier if even_if_finished or (earlier.used_rows() & ~row_files.written()).any() else None


def _require_storable_chunks(layout: Layout) -> None:
    for name, array in layout.features.items():
        if array.row_bytes * layout.chunk_rows > MAX_BLOCK_CHUNK_BYTES:
            raise MpcacheError(
                f"{name} would take {files.size_text(array.row_bytes)} an image, and this cache has room for "
                f"{files.size_text(MAX_BLOCK_CHUNK_BYTES // layout.chunk_rows)}. Keep a later block, or use "
                "a smaller --img-size."
            )


def _report_changes(earlier: Dataset, dataset: Dataset) -> None:
    gone = len({item.content for item in earlier.everything} - {item.content for item in dataset.everything})
    if 2 * gone > len(earlier.everything):
        log.warning(
            "The source lacks %s of the cache's images. If you did not mean that, extract the whole "
            "source again: their features stay until `mpcache compact`.",
            f"{gone:,}",
        )
    elif gone:
        log.info("%s images were deleted or edited. `mpcache compact` frees their space.", f"{gone:,}")
    labels = {item.path: item.label for item in earlier.items if item.label}
    if changed := [item.path for item in dataset.items if labels.get(item.path, item.label) != item.label]:
        log.warning("These images now have another label than the cache had: %s.", shortlist(changed, 3))


def is_unrelated(earlier: Catalog, dataset: Dataset) -> bool:
    # The path of an image in memory is an index, which says nothing about it.
    same_root = earlier.dataset.root == dataset.root and not dataset.memory
    paths = {item.path for item in earlier.dataset.everything} if same_root else set()
    return not any(
        item.path in paths or (item.content, 0) in earlier.row_by_key for item in dataset.everything
    )


def _announce(store: Store, catalog: Catalog, missing: np.ndarray) -> None:
    layout = catalog.layout
    announce_dataset(catalog.dataset)
    kept = "summaries only"
    if not layout.summary_only:
        tokens, width = layout.features["tokens"].shape
        kept = f"{tokens} tokens of {width} {layout.dtype} values an image"
    if layout.blocks:
        kept += f", and the output of {blocks_text(layout.block_numbers)} in {layout.block_dtype}"
    log.info(
        "%s will take %s, with %s. Computing features in %s for %s images or views.",
        store.path,
        files.size_text(len(catalog.row_keys) * layout.row_bytes),
        kept,
        layout.precision,
        f"{missing.sum():,}",
    )
