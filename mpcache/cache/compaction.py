"""Rewriting a cache with only the rows that its images need."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mpcache import files
from mpcache.cache.formats import store_at
from mpcache.cache.reader import Cache
from mpcache.cache.row_files import RowFiles
from mpcache.outputs import refuse_to_delete
from mpcache.progress import progress


def rewrite_used_rows(path: Path) -> tuple[int, int]:
    """Compact a cache and return its row counts before and after. The old one stays until the new is done."""
    old = Cache(path)
    refuse_to_delete(path, old.store.lost_in_rewrite(old.layout), "compacting")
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
        old.store.replace_with(scratch)
    return len(old.catalog.row_keys), len(kept)
