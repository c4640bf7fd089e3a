"""Rows as byte ranges of files: which are there, and reading and writing them without the library."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpcache import files
from mpcache.cache import checksums
from mpcache.cache.catalog import Catalog, DamagedCatalogError
from mpcache.cache.layout import Part
from mpcache.cache.store import Store
from mpcache.errors import MpcacheError

Batch = tuple[np.ndarray, dict[str, np.ndarray]]  # ascending rows, and their arrays of whole parts


class _Written(NamedTuple):
    rows: np.ndarray
    paths: set[Path]
    records: dict[Part, np.ndarray]


class RowFiles:
    def __init__(self, store: Store, catalog: Catalog) -> None:
        self.store = store
        self.catalog = catalog
        self.arrays, self.parts = catalog.layout.arrays, catalog.layout.parts
        self.chunk_rows = catalog.layout.chunk_rows
        self.count = len(catalog.row_keys)
        try:
            self.chunks = {
                name: store.locate(name, array, self.count, self.chunk_rows)
                for name, array in self.arrays.items()
            }
        except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise DamagedCatalogError(store.path, error) from None

    def spans(self) -> Iterator[tuple[int, int]]:
        """The first row and the end of each chunk."""
        for start in range(0, self.count, self.chunk_rows):
            yield start, min(start + self.chunk_rows, self.count)

    def stretches(self, rows: np.ndarray) -> Iterator[slice]:
        """Split `rows` into slices of consecutive rows that lie in one chunk."""
        breaks = np.flatnonzero((np.diff(rows) != 1) | (rows[1:] % self.chunk_rows == 0)) + 1
        return starmap(slice, pairwise([0, *breaks.tolist(), len(rows)] if len(rows) else []))

    def place(self, name: str, row: int) -> tuple[Path, int]:
        chunks = self.chunks[name]
        assert chunks is not None
        file, offset = chunks[row // self.chunk_rows]
        return file, offset + row % self.chunk_rows * self.arrays[name].row_bytes

    def read(self, name: str, start: int, stop: int, out: np.ndarray | None = None) -> np.ndarray:
        """Read consecutive rows of one chunk without checking them. Missing bytes read as zeros."""
        if out is None:
            out = np.empty((stop - start, *self.arrays[name].shape), self.arrays[name].dtype)
        if self.chunks[name] is None:
            try:
                out[...] = self.store.read_array(name, slice(start, stop))
            except (OSError, RuntimeError, ValueError):  # a compressed chunk that does not decompress
                out[...] = 0
            return out
        path, offset = self.place(name, start)
        raw = out.reshape(-1).view(np.uint8)
        try:
            with path.open("rb") as file:
                file.seek(offset)
                filled = file.readinto(raw.data)
        except FileNotFoundError:
            filled = 0
        raw[filled:] = 0
        return out

    def read_records(self) -> np.ndarray:
        """Return the checksums and seals, as [parts, rows, 4]."""
        return np.stack(
            [
                np.concatenate([self.read(part.checksums, *span) for span in self.spans()])
                for part in self.parts
            ]
        )

    def sealed(self) -> np.ndarray:
        """A mask [parts, rows] of what is recorded as written."""
        return checksums.sealed(self.read_records())

    def lost(self) -> np.ndarray:
        """A mask of the rows that are recorded as written, but lie beyond the end of their file."""
        return (self.sealed() & ~self._present()).any(axis=0)

    def written(self) -> np.ndarray:
        """A mask of the rows that have all their parts."""
        return (self.sealed() & self._present()).all(axis=0)

    def short_files(self) -> dict[Path, int]:
        """Truncated files, with the size that they should have."""
        sizes = self.store.full_sizes(self.catalog)
        return {path: size for path, size in sizes.items() if path.exists() and path.stat().st_size < size}

    def prepare_for_writing(self) -> None:
        """Mark truncated rows as unwritten, then restore the files' sizes, which fills them with zeros."""
        if None in self.chunks.values():
            raise MpcacheError(
                f"Another tool has compressed or rechunked {self.store.path}, so it can be read but not "
                "updated. Run `mpcache compact` on it first."
            )
        self.forget(np.flatnonzero(self.lost()))
        for path, size in self.short_files().items():
            os.truncate(path, size)

    def commit(self, batches: list[Batch], map_all: Callable[..., Iterable[Any]] = map) -> None:
        """Write the batches, and record their checksums once all their rows are on disk.

        `map_all` may be that of a thread pool, to write and sync in parallel.
        """
        written: list[_Written] = list(map_all(self._write_batch, batches))
        list(map_all(files.sync, {path for batch in written for path in batch.paths}))
        for part in self.parts:
            if own := [(batch.rows, batch.records[part]) for batch in written if part in batch.records]:
                self._record(part.checksums, *map(np.concatenate, zip(*own, strict=True)))

    def forget(self, rows: np.ndarray) -> None:
        for part in self.parts:
            self._record(part.checksums, rows, np.zeros((len(rows), 4), "<u4"))

    def write(self, name: str, row: int, values: np.ndarray) -> Path:
        path, offset = self.place(name, row)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.truncate(path, self.chunk_rows * self.arrays[name].row_bytes)  # Zarr needs full-size chunks
            files.sync(path.parent)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(values.data)
        return path

    def _write_batch(self, batch: Batch) -> _Written:
        rows, features = batch
        paths = {
            self.write(name, int(rows[stretch.start]), values[stretch])
            for stretch in self.stretches(rows)
            for name, values in features.items()
        }
        keys = [self.catalog.row_keys[row] for row in rows.tolist()]
        records = {
            part: checksums.records(keys, [features[name] for name in part.features])
            for part in self.parts
            if part.features[0] in features
        }
        return _Written(rows, paths, records)

    def _present(self) -> np.ndarray:
        """A mask [parts, rows] of what lies inside files that exist."""
        present = np.ones((len(self.parts), self.count), bool)
        for part, mask in zip(self.parts, present, strict=True):
            for name in (part.checksums, *part.features):
                for start, stop in self.spans() if self.chunks[name] else ():
                    path, offset = self.place(name, start)
                    size = path.stat().st_size if path.exists() else 0
                    mask[start + max(0, size - offset) // self.arrays[name].row_bytes : stop] = False
        return present

    def _record(self, name: str, rows: np.ndarray, records: np.ndarray) -> None:
        """Write checksums, with one write within one page per chunk, so a kill cannot record half a batch."""
        chunk_of = rows // self.chunk_rows
        touched = set()
        for chunk in np.unique(chunk_of).tolist():
            start = chunk * self.chunk_rows
            page = self.read(name, start, min(start + self.chunk_rows, self.count))
            page[rows[chunk_of == chunk] - start] = records[chunk_of == chunk]
            touched.add(self.write(name, start, page))
        for path in touched:
            files.sync(path)
