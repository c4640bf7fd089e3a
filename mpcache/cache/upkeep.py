"""Finding what differs from what was written, and rewriting a cache with only the rows that it needs."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mpcache.cache.layout import CHECKSUMS
from mpcache.cache.reader import Cache, store_at
from mpcache.cache.rows import RowFiles, make_records, sealed
from mpcache.cache.store import Store
from mpcache.runtime import files
from mpcache.runtime.outputs import refuse_to_delete
from mpcache.runtime.progress import progress


@dataclass(frozen=True, kw_only=True)
class Damage:
    unwritten: np.ndarray  # rows that an image needs and that have no record
    lost: np.ndarray  # rows in a truncated or missing file
    altered: np.ndarray  # rows that fail a checksum
    short_files: list[Path]
    dirty_padding: list[str]  # arrays with stray bytes after their last row

    @property
    def rows(self) -> np.ndarray:
        return np.unique(np.concatenate([self.unwritten, self.lost, self.altered]))

    def describe(self) -> list[str]:
        kinds = {
            "have no record of being written": self.unwritten,
            "lie in a missing or truncated file": self.lost,
            "fail their checksum": self.altered,
        }
        return [
            *(f"{path} is truncated" for path in self.short_files),
            *(f"rows that {kind}: {len(rows):,}" for kind, rows in kinds.items() if len(rows)),
            *(f"the unused space after the last row of {name} is altered" for name in self.dirty_padding),
        ]


def find_damage(row_files: RowFiles) -> Damage:
    catalog = row_files.catalog
    records = row_files.read_records()
    is_sealed = sealed(records)
    lost = row_files.lost()
    differs = np.zeros_like(is_sealed)
    with progress("Verifying", row_files.count, "rows") as advance:
        for start, stop in row_files.spans():
            for index, part in enumerate(row_files.parts):
                arrays = [row_files.read(name, start, stop) for name in part.features]
                found = make_records(catalog.row_keys[start:stop], arrays)
                differs[index, start:stop] = (found != records[index, start:stop]).any(axis=1)
            advance(stop - start)
    return Damage(
        unwritten=np.flatnonzero(catalog.used_rows() & ~is_sealed.all(axis=0)),
        lost=np.flatnonzero(lost),
        altered=np.flatnonzero((is_sealed & differs).any(axis=0) & ~lost),
        short_files=list(row_files.short_files()),
        dirty_padding=[name for name in row_files.arrays if _padding(row_files, name).view(np.uint8).any()],
    )


def discard(row_files: RowFiles, damage: Damage) -> None:
    """Mark the damaged rows as unwritten, which leaves the cache valid but incomplete."""
    row_files.prepare_for_writing()
    row_files.forget(damage.altered)
    for name in damage.dirty_padding:
        files.sync(row_files.write(name, row_files.count, np.zeros_like(_padding(row_files, name))))


def _padding(row_files: RowFiles, name: str) -> np.ndarray:
    spare = -row_files.count % row_files.chunk_rows
    if spare == 0 or row_files.chunks[name] is None or row_files.chunks[CHECKSUMS] is None:
        return np.zeros(0)
    return row_files.read(name, row_files.count, row_files.count + spare)


def rewrite_used_rows(existing: Store) -> tuple[int, int]:
    """Compact a cache and return its row counts before and after. The old one stays until the new is done."""
    old = Cache(existing)
    path = existing.local
    refuse_to_delete(existing.path, existing.lost_in_rewrite(old.layout), "compacting")
    kept = np.flatnonzero(old.catalog.used_rows())
    catalog = replace(old.catalog, row_keys=[old.catalog.row_keys[row] for row in kept])
    weights = old.embedded_weights()
    needed = len(kept) * old.layout.row_bytes + len(weights or b"")
    files.require_free_space(path, needed, "Compacting writes a new copy before it removes the old one.")
    with files.scratch_beside(path) as scratch, progress("Compacting", len(kept), "rows") as advance:
        store = store_at(scratch)
        store.write_catalog(catalog, weights)
        new = RowFiles(store, catalog)
        for start, stop in new.spans():
            features = {
                name: old.read_into(name, kept[start:stop], old.empty(name, stop - start))
                for name in old.layout.features
            }
            new.commit([(np.arange(start, stop), features)])
            advance(stop - start)
        existing.rewrite_with(scratch)
    return len(old.catalog.row_keys), len(kept)
