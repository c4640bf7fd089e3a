"""Bringing a cache's catalog in line with a dataset, before its rows are computed and after.

Only the first rank does this, holding the cache's lock.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpcache import files
from mpcache.backbones import checkpoints
from mpcache.backbones.backbone import Backbone
from mpcache.cache import planning
from mpcache.cache.catalog import Catalog, Views
from mpcache.cache.layout import Layout
from mpcache.cache.row_files import RowFiles
from mpcache.cache.store import Store, weights_checksum
from mpcache.data.dataset import Dataset
from mpcache.data.skipped import refuse_skipped
from mpcache.data.splits import Carving, announce_splits
from mpcache.data.survey import survey
from mpcache.errors import MpcacheError, some_of
from mpcache.overwriting import refuse_to_delete
from mpcache.progress import log
from mpcache.specs import BackboneSpec, Json

TABLE_BYTES_PER_IMAGE = 200
SMALLER = "Free some, or make the cache smaller with --dtype int8, --pool 2 or --summary-only."


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """None keeps what an existing cache has recorded."""

    layout: Layout
    source: Json
    keep_precision: bool
    val_fraction: float | None
    seed: int | None
    views: int | None
    flip: bool | None
    strict: bool
    force: bool


class Work(NamedTuple):
    catalog: Catalog
    pending: np.ndarray  # rows


def begin_update(store: Store, dataset: Dataset, backbone: Backbone, wishes: Wishes) -> Work:
    """Nothing is changed until every check has passed."""
    store.recover()
    earlier = _reusable_catalog(store, wishes)
    blank = _settings(store, wishes, earlier)
    dataset = survey(dataset, backbone.spec.preprocessing, earlier.dataset if earlier else None)
    refuse_skipped(dataset.root, dataset.skipped, strict=wishes.strict, any_left=bool(dataset.items))
    if earlier and _is_unrelated(earlier, dataset):
        if not wishes.force:
            raise MpcacheError(
                f"{store.path} holds other images, from {earlier.dataset.root}. "
                "Choose another output with -o, or replace it with --force."
            )
        earlier, blank = None, _settings(store, wishes, None)

    weights = None
    if blank.layout.backbone.needs_embedding and not (earlier and store.intact_weights(earlier)):
        weights = checkpoints.serialise(backbone.model)
        blank = replace(blank, weights_checksum=weights_checksum(weights))
    catalog = planning.plan(blank, dataset, earlier)

    missing = catalog.used_rows()
    if earlier:
        row_files = RowFiles(store, earlier)
        row_files.prepare_for_writing()
        missing[: row_files.count] &= ~row_files.written()
    needed = int(missing.sum()) * catalog.layout.row_bytes + len(weights or b"")
    freed = files.size_on_disk(store.path) if earlier is None else 0
    files.require_free_space(store.path, needed + TABLE_BYTES_PER_IMAGE * len(dataset.items) - freed, SMALLER)
    _announce(store, catalog, missing)
    if earlier and (gone := {i.content for i in earlier.dataset.items} - {i.content for i in dataset.items}):
        log.info("Images deleted or edited: %s. Their rows stay until `mpcache compact`.", f"{len(gone):,}")

    if earlier:
        _warn_of_new_labels(earlier.dataset, dataset)
    if earlier is None:
        store.require_replaceable()
        store.delete()
    if earlier is None or weights or earlier.encode()[0] != catalog.encode()[0]:
        if earlier:
            refuse_to_delete(store.path, store.lost_in_update(), "an update")
        store.write_catalog(catalog, weights)
    return Work(catalog, np.flatnonzero(missing))


def finish_update(store: Store, catalog: Catalog, unreadable: dict[bytes, str]) -> Catalog:
    if not unreadable:
        return catalog
    catalog = planning.without_images(catalog, unreadable)
    dataset = catalog.dataset
    refuse_skipped(dataset.root, dataset.skipped, strict=False, any_left=bool(dataset.items))
    refuse_to_delete(store.path, store.lost_in_update(), "an update")
    store.write_catalog(catalog, None)
    return catalog


def refuse_other_settings(path: Path, backbone: BackboneSpec, differing: list[str]) -> None:
    if differing:
        raise MpcacheError(
            f"{path} was made with other settings (backbone {backbone.name}): its "
            f"{'; '.join(differing[:8])}. Leave those options out to keep the cache's, choose another output "
            "with -o, or replace it with --force."
        )


def _reusable_catalog(store: Store, wishes: Wishes) -> Catalog | None:
    """--force starts afresh, unless the same command left the cache unfinished: then it resumes."""
    if files.is_vacant(store.path):
        return None
    if not wishes.force:
        return store.read_catalog()
    store.require_replaceable()
    fresh = _settings(store, wishes, None)
    try:
        earlier = store.read_catalog()
        row_files = RowFiles(store, earlier)
    except MpcacheError:
        return None
    is_same = (earlier.carving, earlier.views) == (fresh.carving, fresh.views)
    if not is_same or earlier.layout.differences_from(fresh.layout) or None in row_files.chunks.values():
        return None
    return earlier if (earlier.used_rows() & ~row_files.written()).any() else None


def _settings(store: Store, wishes: Wishes, earlier: Catalog | None) -> Catalog:
    """A catalog with no images yet. Refuses settings that would mix two kinds of features in one cache."""
    carving, views = (earlier.carving, earlier.views) if earlier else (Carving(), Views())
    carving = Carving(
        fraction=carving.fraction if wishes.val_fraction is None else float(wishes.val_fraction),
        seed=carving.seed if wishes.seed is None else int(wishes.seed),
    )
    views = Views(
        count=views.count if wishes.views is None else wishes.views,
        seed=carving.seed,
        flip=views.flip if wishes.flip is None else wishes.flip,
    )
    layout = wishes.layout
    if earlier:
        if wishes.keep_precision:
            layout = replace(layout, precision=earlier.layout.precision)
        differing = earlier.layout.differences_from(layout)
        if any(view for _, view in earlier.row_keys):
            differing += earlier.views.differences_from(views)
        refuse_other_settings(store.path, earlier.layout.backbone, differing)
        layout = earlier.layout
    return Catalog(
        layout=layout,
        dataset=Dataset(Path(), []),
        carving=carving,
        views=views,
        row_keys=[],
        source=wishes.source,
        samples=np.zeros(0),
        weights_checksum=earlier.weights_checksum if earlier else None,
    )


def _warn_of_new_labels(earlier: Dataset, dataset: Dataset) -> None:
    """A table that is read with another column or task than before changes labels, and nothing else."""
    labels = {item.path: item.label for item in earlier.items}
    if changed := [item.path for item in dataset.items if labels.get(item.path, item.label) != item.label]:
        log.warning("These images now have another label than the cache had: %s.", some_of(changed, 3))


def _is_unrelated(earlier: Catalog, dataset: Dataset) -> bool:
    same_root = earlier.dataset.root == dataset.root
    paths = {item.path for item in earlier.dataset.items} if same_root else set()
    return not any(item.path in paths or (item.content, 0) in earlier.row_of for item in dataset.items)


def _announce(store: Store, catalog: Catalog, missing: np.ndarray) -> None:
    layout = catalog.layout
    announce_splits(catalog.dataset, catalog.carving)
    kept = (
        "summaries only"
        if layout.summary_only
        else (f"{layout.shape.tokens} tokens of width {layout.shape.token_width} each, as {layout.dtype}")
    )
    log.info(
        "%s will take %s: %s. Rows to compute in %s: %s.",
        store.path,
        files.size_text(len(catalog.row_keys) * layout.row_bytes),
        kept,
        layout.precision,
        f"{missing.sum():,}",
    )
