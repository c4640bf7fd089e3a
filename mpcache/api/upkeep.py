"""Checking, repairing and compacting a cache."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpcache.cache.reader import store_at
from mpcache.cache.rows import RowFiles
from mpcache.cache.upkeep import Damage, discard, find_damage, rewrite_used_rows
from mpcache.data.images.workers import Decoders
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.files import StrPath
from mpcache.runtime.isolation import isolated
from mpcache.specs import Json


@isolated
def verify(
    cache: StrPath, *, repair: bool = False, root: StrPath | None = None, device: str = "auto"
) -> Json:
    """Read a whole cache and name the images whose features are missing or altered.

    With `repair`, recompute just those, from the images under `root` if they have moved.
    """
    store = store_at(Path(cache))
    store.require_existing()
    with store.writing() if repair else nullcontext():
        if repair:
            store.recover()
        problems = store.reread()
        revision = store.revision()
        catalog = store.read_catalog()
        if root is not None:
            catalog = replace(catalog, dataset=replace(catalog.dataset, root=Path(root).resolve()))
        row_files = RowFiles(store, catalog)
        damage = find_damage(row_files)
        problems += damage.describe()
        has_lost_weights = catalog.weights_checksum and store.intact_weights(catalog) is None
        if has_lost_weights:
            problems.append("the backbone's weights are altered")
        if problems:
            store.require_revision(revision)
        if repair and (damage.describe() or has_lost_weights):
            _repair(row_files, damage, device)
    damaged = [item.path for item in catalog.items_in(damage.rows)]
    return {
        "cache": str(store.path),
        "ok": repair or not problems,
        "images": len(catalog.dataset.everything),
        "problems": problems,
        "damaged": damaged,
        "repaired": len(damaged) if repair else 0,
    }


def _repair(row_files: RowFiles, damage: Damage, device: str) -> None:
    # Verifying alone needs no torch.
    from mpcache.backbones.loading import restore_backbone
    from mpcache.extraction.rows import fill_rows
    from mpcache.runtime.devices import Hardware, resolve_device

    catalog = row_files.catalog
    hardware = Hardware(resolve_device(device))
    backbone = restore_backbone(catalog.layout.backbone, row_files.store.embedded_weights(catalog))
    discard(row_files, damage)
    pending = np.flatnonzero(catalog.used_rows() & ~row_files.written())
    with Decoders(hardware.workers, hardware.is_accelerated) as decoders:
        unreadable = fill_rows(row_files, pending, backbone, hardware, decoders).unreadable
    if unreadable:
        items = catalog.dataset.everything
        failed = [f"{item.path} ({unreadable[item.content]})" for item in items if item.content in unreadable]
        raise MpcacheError(
            f"Cannot recompute {shortlist(failed)} from {catalog.dataset.root}. If the images have moved, "
            "give their folder with --root; if they have changed, run `mpcache extract` again."
        )


@isolated
def compact(cache: StrPath) -> Json:
    """Rewrite a cache without the rows that no image uses any more."""
    store = store_at(Path(cache))
    store.require_existing()
    with store.writing():
        store.recover()
        size = store.size()
        rows_before, rows = rewrite_used_rows(store)
        freed = max(0, size - store.size())
    return {"cache": str(store.path), "rows": rows, "removed_rows": rows_before - rows, "freed_bytes": freed}
