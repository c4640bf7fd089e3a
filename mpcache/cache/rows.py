"""Rows as byte ranges of files: their checksums, and reading and writing them.

A record says that a row was written: a checksum for each of its arrays, and a seal. Both libraries read
unwritten data as zeros, which is never a sealed record. Checksums are seeded by the row's key, so another
image's intact row fails them too.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, starmap
from pathlib import Path
from queue import Queue
from typing import Any, Self

import numpy as np
import xxhash

from mpcache.cache.catalog import Catalog, DamagedCatalogError, RowKey
from mpcache.cache.layout import Part
from mpcache.cache.store import Store
from mpcache.errors import MpcacheError
from mpcache.runtime import files
from mpcache.runtime.host import usable_cores

SEAL = 0x6D706361
MAX_WAITING_BYTES = 256 * 2**20
MAX_WAITING_BATCHES = 8
MAX_WRITERS = 4
Batch = tuple[np.ndarray, dict[str, np.ndarray]]  # ascending rows, and their arrays of whole parts
# Calling it waits for the features, which may still be on their way from a GPU.
Arriving = Callable[[], dict[str, np.ndarray]]


def checksum(key: RowKey, values: np.ndarray) -> int:
    content, view = key
    return xxhash.xxh3_64_intdigest(values.data, int.from_bytes(content[:8], "little") ^ view) & 0xFFFFFFFF


def make_records(keys: list[RowKey], arrays: list[np.ndarray]) -> np.ndarray:
    """Return each row's checksums and seal for one part's arrays, as uint32 [rows, 4]."""
    table = np.zeros((len(keys), 4), "<u4")
    for column, rows in enumerate(arrays):
        table[:, column] = [checksum(key, row) for key, row in zip(keys, rows, strict=True)]
    table[:, 3] = _seals(table)
    return table


def sealed(table: np.ndarray) -> np.ndarray:
    return table[..., 3] == _seals(table)


def _seals(table: np.ndarray) -> np.ndarray:
    return np.bitwise_xor.reduce(table[..., :3], axis=-1) ^ np.uint32(SEAL)


class RowFiles:
    def __init__(self, store: Store, catalog: Catalog) -> None:
        self.store = store
        self.catalog = catalog
        self.arrays = catalog.layout.arrays
        self.parts = catalog.layout.parts
        self.chunk_rows = catalog.layout.chunk_rows
        self.count = len(catalog.row_keys)
        self._fetched: set[str] = set()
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

    def stretches(self, rows: np.ndarray, gap: int = 0) -> Iterator[slice]:
        """Split `rows` into ascending slices that lie in one chunk, and skip at most `gap` rows at a time."""
        steps = np.diff(rows)
        breaks = np.flatnonzero((steps < 1) | (steps > 1 + gap) | (np.diff(rows // self.chunk_rows) != 0)) + 1
        return starmap(slice, pairwise([0, *breaks.tolist(), len(rows)] if len(rows) else []))

    def fetch(self, name: str) -> None:
        """Call this before reading an array, which may still be in an object store."""
        if name not in self._fetched:
            self.store.fetch(chunk.file for chunk in self.chunks[name] or ())
            self._fetched.add(name)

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
        for part in self.parts:
            self._fetched.discard(part.checksums)  # other ranks may have written since
            self.fetch(part.checksums)
        pages = [[self.read(part.checksums, *span) for span in self.spans()] for part in self.parts]
        return np.stack([np.concatenate(of_part) for of_part in pages])

    def sealed(self) -> np.ndarray:
        """A mask [parts, rows] of what is recorded as written."""
        return sealed(self.read_records())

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
            self.store.fetch_to_change(path)
            os.truncate(path, size)

    def commit(self, batches: list[Batch], map_all: Callable[..., Iterable[Any]] = map) -> None:
        """Write the batches, and record their checksums once all their rows are on disk.

        `map_all` may be that of a thread pool, to write and sync in parallel.
        """
        written = list(map_all(self._write_batch, batches))
        list(map_all(files.sync, {path for paths, _ in written for path in paths}))
        for part in self.parts:
            rows = [rows for rows, features in batches if part.features[0] in features]
            records = [by_part[part] for _, by_part in written if part in by_part]
            if records:
                self._record(part.checksums, np.concatenate(rows), np.concatenate(records))

    def forget(self, rows: np.ndarray) -> None:
        for part in self.parts:
            self._record(part.checksums, rows, np.zeros((len(rows), 4), "<u4"))

    def write(self, name: str, row: int, values: np.ndarray) -> Path:
        path, offset = self.place(name, row)
        self.store.fetch_to_change(path)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.truncate(path, self.chunk_rows * self.arrays[name].row_bytes)  # Zarr needs full-size chunks
            files.sync(path.parent)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(values.data)
        return path

    def _write_batch(self, batch: Batch) -> tuple[set[Path], dict[Part, np.ndarray]]:
        """Return the files that were written, and the records that may follow once those are synced."""
        rows, features = batch
        paths = {
            self.write(name, int(rows[stretch.start]), values[stretch])
            for stretch in self.stretches(rows)
            for name, values in features.items()
        }
        keys = [self.catalog.row_keys[row] for row in rows.tolist()]
        records = {
            part: make_records(keys, [features[name] for name in part.features])
            for part in self.parts
            if part.features[0] in features
        }
        return paths, records

    def _present(self) -> np.ndarray:
        """A mask [parts, rows] of what lies inside files that exist."""
        present = np.ones((len(self.parts), self.count), bool)
        for part, mask in zip(self.parts, present, strict=True):
            for name in (part.checksums, *part.features):
                for start, stop in self.spans() if self.chunks[name] else ():
                    path, offset = self.place(name, start)
                    size = self.store.file_size(path)
                    mask[start + max(0, size - offset) // self.arrays[name].row_bytes : stop] = False
        return present

    def _record(self, name: str, rows: np.ndarray, records: np.ndarray) -> None:
        """Write checksums, with one write within one page per chunk, so a kill cannot record half a batch."""
        chunk_of = rows // self.chunk_rows
        touched = set()
        for chunk in np.unique(chunk_of).tolist():
            start = chunk * self.chunk_rows
            self.store.fetch_to_change(self.place(name, start)[0])
            page = self.read(name, start, min(start + self.chunk_rows, self.count))
            page[rows[chunk_of == chunk] - start] = records[chunk_of == chunk]
            touched.add(self.write(name, start, page))
        for path in touched:
            files.sync(path)


class BackgroundWriter:
    """Commits batches on threads of their own, while the backbone computes the next ones."""

    def __init__(self, row_files: RowFiles, batch_rows: int) -> None:
        self._row_files = row_files
        fitting = MAX_WAITING_BYTES // (batch_rows * row_files.catalog.layout.row_bytes)
        capacity = min(MAX_WAITING_BATCHES, max(2, fitting))
        self._waiting: Queue[tuple[np.ndarray, Arriving] | None] = Queue(capacity)
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._writers = ThreadPoolExecutor(min(MAX_WRITERS, usable_cores()))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Finish storing the batches that were submitted, even on Ctrl-C."""
        self._waiting.put(None)
        self._thread.join()
        self._writers.shutdown()
        if self._error and kind is None:
            raise self._error

    def submit(self, rows: np.ndarray, features: Arriving) -> None:
        if self._error:
            raise self._error
        self._waiting.put((rows, features))

    def _work(self) -> None:
        finished = False
        while not finished:
            # All waiting batches share one fsync, so a slow disk gets larger commits.
            group = [self._waiting.get()]
            group += [self._waiting.get() for _ in range(self._waiting.qsize())]
            finished = group[-1] is None
            batches = [batch for batch in group if batch is not None]
            try:
                if batches and not self._error:
                    self._row_files.commit(
                        [(rows, arriving()) for rows, arriving in batches], self._writers.map
                    )
            except BaseException as error:
                self._error = error
