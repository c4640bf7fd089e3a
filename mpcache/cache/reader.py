"""Reading features. Chunks are memory-mapped, and each row is checked the first time that it is read."""

import os
from functools import lru_cache
from pathlib import Path

import numpy as np

from mpcache.cache import checksums
from mpcache.cache.formats import store_at
from mpcache.cache.layout import FEATURE_ARRAYS
from mpcache.cache.row_files import RowFiles
from mpcache.errors import MpcacheError, some_of


class Cache:
    """A complete cache, opened for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = store_at(path)
        self.catalog = self.store.read_catalog()
        self.layout = self.catalog.layout
        self._files = RowFiles(self.store, self.catalog)
        self._records = self._files.read_records()
        self._checked = {name: np.zeros(self._files.count, bool) for name in self.layout.features}
        self._inodes: dict[Path, int] = {}
        is_mappable = None not in self._files.chunks.values()
        self._chunk = lru_cache(_open_file_budget() if is_mappable else 8)(self._open_chunk)

        used, sealed = self.catalog.used_rows(), checksums.sealed(self._records)
        if (lost := used & sealed & ~self._files.present()).any():
            raise self._damaged(np.flatnonzero(lost))
        if (missing := used & ~sealed).any():
            raise MpcacheError(
                f"{path} is incomplete: {len(self.catalog.items_in(np.flatnonzero(missing))):,} of "
                f"{len(self.catalog.dataset.items):,} images have no features yet. "
                "Run the same `mpcache extract` command again to finish it."
            )

    def empty(self, name: str, rows: int) -> np.ndarray:
        array = self.layout.features[name]
        return np.empty((rows, *array.shape), array.dtype)

    def gather(self, name: str, rows: np.ndarray, tokens: np.ndarray | None = None) -> np.ndarray:
        """These rows of an array, in this order. `tokens` [rows, kept] picks some tokens of each."""
        array = self.layout.features[name]
        shape = (len(rows), *array.shape) if tokens is None else (*tokens.shape, *array.shape[1:])
        out = np.empty(shape, array.dtype)
        chunk_rows, checked = self._files.chunk_rows, self._checked[name]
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
        """Like `gather`, by one read for each run of consecutive rows. For data that is not in memory."""
        for part in self._files.stretches(rows):
            first = int(rows[part.start])
            if self._files.chunks[name] is not None:
                self._require_same_file(self._files.place(name, first)[0])
            self._files.read(name, first, first + len(rows[part]), out[part])
        for position in np.flatnonzero(~self._checked[name][rows]).tolist():
            self._check(name, int(rows[position]), out[position])
        return out

    def token_values(self, rows: np.ndarray) -> np.ndarray:
        """The tokens as float32, whatever the storage type."""
        tokens = self.gather("tokens", rows).astype(np.float32)
        return tokens * self.gather("scales", rows)[:, :, None] if self.layout.dtype == "int8" else tokens

    def require_tokens(self) -> None:
        if self.layout.summary_only:
            raise MpcacheError(
                f"{self.path} was made with --summary-only, and this head reads tokens. "
                "Use --head linear, or extract without --summary-only."
            )

    def _check(self, name: str, row: int, values: np.ndarray) -> None:
        if (
            checksums.checksum(self.catalog.row_keys[row], values)
            != self._records[row, FEATURE_ARRAYS.index(name)]
        ):
            raise self._damaged(np.array([row]))
        self._checked[name][row] = True

    def _damaged(self, rows: np.ndarray) -> MpcacheError:
        paths = [item.path for item in self.catalog.items_in(rows)]
        return MpcacheError(
            f"{self.path} is damaged: the features of {some_of(paths)} are not those that were written. "
            f"Run `mpcache verify --repair {self.path}`."
        )

    def _require_same_file(self, path: Path) -> os.stat_result:
        status = path.stat()
        if self._inodes.setdefault(path, status.st_ino) != status.st_ino:
            raise MpcacheError(f"{self.path} was replaced while it was being read. Run the command again.")
        return status

    def _open_chunk(self, name: str, chunk: int) -> np.ndarray:
        start = chunk * self._files.chunk_rows
        rows = min(self._files.chunk_rows, self._files.count - start)
        if self._files.chunks[name] is None:
            return self._files.read(name, start, start + rows)
        array = self.layout.features[name]
        path, offset = self._files.place(name, start)
        rows = min(rows, (self._require_same_file(path).st_size - offset) // array.row_bytes)
        return np.asarray(np.memmap(path, array.dtype, "r", offset, (rows, *array.shape)))


def _open_file_budget() -> int:
    """Each map holds a file descriptor, and a large cache has more chunks than a process may open."""
    if os.name == "nt":
        return 4096
    return min(os.sysconf("SC_OPEN_MAX") // 4, 16384)
