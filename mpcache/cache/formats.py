"""A cache's suffix picks its format. Each library is imported only when its format is used."""

from pathlib import Path

from mpcache.cache.store import Store
from mpcache.errors import MpcacheError
from mpcache.files import HDF5_SUFFIXES, is_cache_path


def store_at(path: Path) -> Store:
    if not is_cache_path(path):
        raise MpcacheError(f"{path} is not a cache's name, which must end in .zarr, .h5 or .hdf5.")
    if path.suffix.lower() in HDF5_SUFFIXES:
        from mpcache.cache.hdf5_store import Hdf5Store

        return Hdf5Store(path)
    from mpcache.cache.zarr_store import ZarrStore

    return ZarrStore(path)
