"""Reading features. Chunks are memory-mapped, and each row is checked the first time that it is read."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np

from mpcache.cache.codec import from_integers
from mpcache.cache.layout import LAST
from mpcache.cache.rows import RowFiles, checksum, sealed
from mpcache.cache.store import Store
from mpcache.data.dataset import Item
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.files import HDF5_SUFFIXES, is_cache_path
from mpcache.runtime.paths import as_path, is_cache_address

SKIPPED_BYTES = 2**16  # reading this much in vain is quicker than another read


def store_at(path: Path) -> Store:
    """A cache's suffix picks its format. Each library is imported only when its format is used."""
    if not is_cache_path(path):
        raise MpcacheError(f"{path} is not a cache's name, which must end in .zarr, .h5 or .hdf5.")
    if is_cache_address(path):
        from mpcache.cache.remote_store import RemoteStore

        return RemoteStore(as_path(path))
    if path.suffix.lower() in HDF5_SUFFIXES:
        from mpcache.cache.hdf5_store import Hdf5Store

        return Hdf5Store(path)
    from mpcache.cache.zarr_store import ZarrStore

    return ZarrStore(path)


class Cache:
    """A complete cache, opened for reading."""

    def __init__(self, place: Path | Store) -> None:
        self.store = place if isinstance(place, Store) else store_at(place)
        self.path = self.store.path
        self._revision = self.store.revision()
        with self.store.reading(self._revision):
            self.catalog = self.store.read_catalog()
            self._files = RowFiles(self.store, self.catalog)
            records = self._files.read_records()
            self._require_complete(sealed(records))
            self.layout = self.catalog.layout
        self._checksums = {
            name: table[:, column]
            for part, table in zip(self.layout.parts, records, strict=True)
            for column, name in enumerate(part.features)
        }
        self._checked = {name: np.zeros(self._files.count, bool) for name in self.layout.features}
        self._inodes: dict[Path, int] = {}
        # Each mapped chunk holds one of the process's limited file descriptors.
        self._mapped_chunks = 4096 if os.name == "nt" else min(os.sysconf("SC_OPEN_MAX") // 4, 16384)
        is_mappable = None not in self._files.chunks.values()
        self._chunk = lru_cache(self._mapped_chunks if is_mappable else 8)(self._open_chunk)

    def _require_complete(self, sealed: np.ndarray) -> None:
        used = self.catalog.used_rows()
        lost = np.flatnonzero(used & self._files.lost())
        if len(lost):
            raise self._damaged(lost)
        missing = np.flatnonzero(used & ~sealed.all(axis=0))
        if len(missing):
            raise MpcacheError(
                f"{self.path} is incomplete: {len(self.catalog.items_in(missing)):,} of "
                f"{len(self.catalog.dataset.everything):,} images have no features yet. "
                "Run the same `mpcache extract` command again to finish it."
            )

    def embedded_weights(self) -> bytes | None:
        with self.store.reading(self._revision):
            return self.store.embedded_weights(self.catalog)

    def can_map(self, arrays: int, rows: np.ndarray) -> bool:
        """Whether these rows' chunks can all stay open. Opening one again for each row is very slow."""
        return arrays * len(np.unique(rows // self._files.chunk_rows)) <= self._mapped_chunks

    def empty(self, name: str, rows: int) -> np.ndarray:
        array = self.layout.features[name]
        return np.empty((rows, *array.shape), array.dtype)

    def gather(self, name: str, rows: np.ndarray, tokens: np.ndarray | None = None) -> np.ndarray:
        """Copy these rows of an array, in this order. `tokens` [rows, kept] selects tokens in each row."""
        array = self.layout.features[name]
        shape = (len(rows), *array.shape) if tokens is None else (*tokens.shape, *array.shape[1:])
        out = np.empty(shape, array.dtype)
        chunk_rows = self._files.chunk_rows
        checked = self._checked[name]
        for position, row in enumerate(rows.tolist()):
            values = self._chunk(name, row // chunk_rows)[row % chunk_rows]
            if not checked[row]:
                self._check(name, row, values)
            if tokens is None:
                out[position] = values
            else:  # in its default mode, take copies twice
                values.take(tokens[position], axis=0, out=out[position], mode="clip")
        return out

    def read_into(self, name: str, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Read rows into `out`, with one read for each stretch. Suits data that is not in memory."""
        self._files.fetch(name)
        for part in self._files.stretches(rows, gap=SKIPPED_BYTES // self.layout.features[name].row_bytes):
            first = int(rows[part.start])
            stop = int(rows[part.stop - 1]) + 1
            with self._from_same_file(name, first):
                if stop - first == len(rows[part]):
                    self._files.read(name, first, stop, out[part])
                else:
                    out[part] = self._files.read(name, first, stop)[rows[part] - first]
        for position in np.flatnonzero(~self._checked[name][rows]).tolist():
            self._check(name, int(rows[position]), out[position])
        return out

    def summaries(self, items: list[Item]) -> np.ndarray:
        return self.gather("summary", self.catalog.rows(items))

    def token_values(self, rows: np.ndarray) -> np.ndarray:
        """The last block's tokens as floats of the backbone's width, whatever the storage type."""
        tokens = self.gather("tokens", rows)
        if "scales" in self.layout.features:
            tokens = from_integers(tokens, self.gather("scales", rows))
        basis = self.catalog.bases.get(LAST)
        return tokens @ basis.axes.T + basis.mean if basis else tokens

    def require_labels(self) -> None:
        if self.catalog.dataset.is_unlabelled:
            raise MpcacheError(
                f"{self.path} has no labels. `mpcache suggest {self.path}` picks images to label, and "
                f"`mpcache extract TABLE -o {self.path}` adds labels and keeps the features."
            )

    def require_tokens(self) -> None:
        if self.layout.summary_only:
            raise MpcacheError(
                f"{self.path} was made with --summary-only, and this head reads tokens. "
                "Use --head linear, or extract without --summary-only."
            )

    def _check(self, name: str, row: int, values: np.ndarray) -> None:
        if checksum(self.catalog.row_keys[row], values) != self._checksums[name][row]:
            raise self._damaged(np.array([row]))
        self._checked[name][row] = True

    def _damaged(self, rows: np.ndarray) -> MpcacheError:
        self.store.require_revision(self._revision)
        paths = [item.path for item in self.catalog.items_in(rows)]
        return MpcacheError(
            f"{self.path} is damaged: the features of {shortlist(paths)} are not those that were written. "
            f"Run `mpcache verify --repair {self.path}`."
        )

    @contextmanager
    def _from_same_file(self, name: str, row: int) -> Iterator[None]:
        """Fail if the row's file was replaced since its first read, because rows are checked only once."""

        def require_same_file() -> None:
            if self._files.chunks[name] is None:
                self.store.require_revision(self._revision)
                return
            path, _ = self._files.place(name, row)
            inode = path.stat().st_ino
            if self._inodes.setdefault(path, inode) != inode:
                raise MpcacheError(f"{path} was replaced while it was being read. Run the command again.")

        with self.store.reading(self._revision):
            require_same_file()
            yield
            require_same_file()

    def _open_chunk(self, name: str, chunk: int) -> np.ndarray:
        self._files.fetch(name)
        start = chunk * self._files.chunk_rows
        rows = min(self._files.chunk_rows, self._files.count - start)
        with self._from_same_file(name, start):
            if self._files.chunks[name] is None:
                return self._files.read(name, start, start + rows)
            array = self.layout.features[name]
            path, offset = self._files.place(name, start)
            present = (path.stat().st_size - offset) // array.row_bytes
            if present < rows:
                self.store.require_revision(self._revision)
            return np.asarray(np.memmap(path, array.dtype, "r", offset, (min(rows, present), *array.shape)))
