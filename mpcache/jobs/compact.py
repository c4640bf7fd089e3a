"""Giving back the space of deleted and edited images."""

from pathlib import Path

from mpcache import files
from mpcache.cache.compaction import rewrite_used_rows
from mpcache.cache.formats import store_at
from mpcache.errors import MpcacheError
from mpcache.files import StrPath
from mpcache.isolation import isolated
from mpcache.specs import Json


@isolated
def compact(cache: StrPath) -> Json:
    """Rewrite a cache without the rows that no image uses any more."""
    store = store_at(Path(cache))
    if not store.path.exists():
        raise MpcacheError(f"{store.path} does not exist.")
    with files.sole_writer(store.path):
        store.recover()
        size = files.size_on_disk(store.path)
        rows_before, rows = rewrite_used_rows(store.path)
        freed = max(0, size - files.size_on_disk(store.path))
    return {"cache": str(store.path), "rows": rows, "removed_rows": rows_before - rows, "freed_bytes": freed}
