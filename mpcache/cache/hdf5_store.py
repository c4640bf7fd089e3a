"""One HDF5 file whose chunks are allocated early, so that rows are written while the library has it closed.

HDF5 never opens the real file for writing: a killed writer could leave it unreadable. It edits a `DraftFile`,
which holds its writes in memory. `commit` saves the pages that will change in a journal beside the file, then
changes them. While the journal exists, `roll_back` restores the file.
"""

import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import safetensors.numpy

from mpcache.cache.catalog import Catalog
from mpcache.cache.layout import RowArray
from mpcache.cache.store import HEADER, WEIGHTS, Chunk, Store, foreign_attributes
from mpcache.runtime import files
from mpcache.runtime.host import ctrl_c_deferred
from mpcache.specs import Json

PAGE = 4096
SIGNATURE = b"\x89HDF\r\n\x1a\n"
END_ADDRESS = slice(28, 36)  # in superblock versions 2 and 3
LIBRARY_VERSION = ("v110", "v110")  # the first with checksummed chunk indexes
SPACER_BYTES = 60_000  # an attribute this small counts as metadata
CHUNKS_PER_SPACER = 500
REWRITTEN = ("images/split", "images/lookalike")  # once the features show the look-alikes


class Hdf5Store(Store):
    safe_across_machines = False  # network file systems do not merge writes to one file from several clients
    header_name = ""

    def foreign_entries(self) -> list[str]:
        groups, arrays = self.own_nodes()
        with self._reading() as file:
            names = [*file, *(f"{group}/{name}" for group in groups for name in file.get(group, ()))]
            foreign = [name for name in names if name not in (*groups, *arrays)]
            for node in ("", *groups, *arrays):
                if f"/{node}" in file:
                    foreign += foreign_attributes(node, file[f"/{node}"].attrs)
        return foreign

    def read_header(self) -> Json | None:
        if not self.path.is_file():
            return None
        with self._reading() as file:
            return json.loads(file.attrs[HEADER]) if HEADER in file.attrs else None

    def read_array(self, name: str, rows: slice) -> np.ndarray:
        with self._reading() as file:
            stored = file[name]
            return stored.asstr("utf-8")[rows] if stored.dtype.kind in "SO" else stored[rows]

    def locate(self, name: str, array: RowArray, rows: int, chunk_rows: int) -> list[Chunk] | None:
        with self._reading() as file:
            stored = file[name]
            is_plain = (
                stored.id.get_create_plist().get_nfilters() == 0
                and stored.shape == (rows, *array.shape)
                and stored.chunks == (chunk_rows, *array.shape)
                and stored.dtype == array.dtype
            )
            if not is_plain:
                return None
            extents = _chunk_extents(stored)
        if len(extents) != math.ceil(rows / chunk_rows):
            return None
        return [Chunk(self.path, offset) for offset, _ in extents]

    def write_catalog(self, catalog: Catalog, weights: bytes | None) -> None:
        if self.path.exists():
            _edit(self.path, "r+", catalog, weights)
            return
        with files.scratch_beside(self.path) as scratch:
            scratch.touch()
            _edit(scratch, "w", catalog, weights)
            self.replace_with(scratch)

    def full_sizes(self, catalog: Catalog) -> dict[Path, int]:
        return {self.path: _recorded_size(self.path)}

    def replace_with(self, other: Path) -> None:
        files.publish(other, self.path)

    def is_mid_update(self) -> bool:
        return journal_path(self.path).exists()

    def recover(self) -> None:
        roll_back(self.path)

    def delete(self) -> None:
        files.remove(self.path.resolve())
        self.recover()

    @contextmanager
    def _reading(self) -> Iterator[h5py.File]:
        """Open the file to read. HDF5 refuses a truncated one, so pad it with zeros to find what is lost."""
        size = _recorded_size(self.path)
        if size <= self.path.stat().st_size:
            with h5py.File(self.path, "r", locking=False) as file:
                yield file
        else:
            with DraftFile(self.path, size) as padded, h5py.File(padded, "r") as file:
                yield file


def _recorded_size(path: Path) -> int:
    with path.open("rb") as file:
        superblock = file.read(END_ADDRESS.stop)
    is_known = superblock.startswith(SIGNATURE) and superblock[8:10] in (b"\x02\x08", b"\x03\x08")
    return int.from_bytes(superblock[END_ADDRESS], "little") if is_known else path.stat().st_size


def _chunk_extents(dataset: h5py.Dataset) -> list[tuple[int, int]]:
    """The offset and size of each allocated chunk, in the order of their rows."""
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    return [(chunk.byte_offset, chunk.size) for chunk in sorted(chunks, key=lambda chunk: chunk.chunk_offset)]


def _edit(path: Path, mode: str, catalog: Catalog, weights: bytes | None) -> None:
    chunks = math.ceil(len(catalog.row_keys) / catalog.layout.chunk_rows)
    old_size = path.stat().st_size
    # An exception in one of HDF5's calls to the draft can crash it.
    with ctrl_c_deferred(), DraftFile(path, old_size) as draft:
        with h5py.File(
            draft, mode, libver=LIBRARY_VERSION, alignment_threshold=PAGE, alignment_interval=PAGE
        ) as file:
            _write_tables(file, catalog, weights)
            for name, array in catalog.layout.arrays.items():
                if name not in file:
                    _create_rows(file, name, array, catalog.layout.chunk_rows)
            known = {name: len(_chunk_extents(file[name])) for name in catalog.layout.arrays}
            missing = sum(chunks - known[part.checksums] for part in catalog.layout.parts)
            with _room_for_indexes(file, missing) if missing else nullcontext():
                for name in known:
                    file[name].resize(len(catalog.row_keys), axis=0)
            new_chunks = [extent for name in known for extent in _chunk_extents(file[name])[known[name] :]]
        for offset, size in new_chunks:
            if offset < old_size:  # space that an old table has left is not blank
                draft.seek(offset)
                draft.write(bytes(min(size, old_size - offset)))
        draft.commit()


@contextmanager
def _room_for_indexes(file: h5py.File, new_chunks: int) -> Iterator[None]:
    """Keep the index entries of new chunks away from the file's end, where truncation would destroy them.

    HDF5 puts an entry after its chunk unless it has freed metadata space, so free some ahead of the chunks.
    """
    for number in range(1 + new_chunks // CHUNKS_PER_SPACER):
        file.create_group(f"spacers/{number}").attrs["space"] = np.zeros(SPACER_BYTES, np.uint8)
    file.create_dataset("fence", data=np.zeros(SPACER_BYTES, np.uint8))
    del file["spacers"]
    yield
    del file["fence"]


def _write_tables(file: h5py.File, catalog: Catalog, weights: bytes | None) -> None:
    header, columns = catalog.encode()
    # Text has fixed length, because HDF5 never reuses the space of variable-length strings.
    file.attrs[HEADER] = np.bytes_(json.dumps(header))
    for name, values in columns.items():
        if isinstance(values, list):
            encoded = [value.encode() for value in values]
            values = np.array(encoded, h5py.string_dtype("utf-8", max([1, *map(len, encoded)])))
        # A column that stays in its place is not moved to the file's end, where truncation would destroy it.
        if name in file and (file[name].shape, file[name].dtype) == (values.shape, values.dtype):
            if not np.array_equal(file[name][...], values):
                file[name][...] = values
            continue
        file.pop(name, None)
        is_compressed = values.nbytes > PAGE and name not in REWRITTEN
        file.create_dataset(name, data=values, compression="gzip" if is_compressed else None)
    if weights is not None:
        file.pop(WEIGHTS, None)
        file.create_dataset(WEIGHTS, data=np.frombuffer(weights, np.uint8))


def _create_rows(file: h5py.File, name: str, array: RowArray, chunk_rows: int) -> None:
    allocated_early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    allocated_early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    file.create_dataset(
        name,
        shape=(0, *array.shape),
        maxshape=(None, *array.shape),
        chunks=(chunk_rows, *array.shape),
        dtype=array.dtype,
        dcpl=allocated_early,
        fill_time="never",
    )


class DraftFile(io.RawIOBase):
    """A file for h5py, as it would be after some writes. Bytes past the real end read as zeros."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size
        self._real = path.open("rb")
        self._pages: dict[int, bytearray] = {}
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view[:] = self._real_bytes(self._position, len(view))
        for page, in_page, in_buffer in self._spans(len(view)):
            if page in self._pages:
                view[in_buffer] = self._pages[page][in_page]
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        for page, in_page, in_buffer in self._spans(len(view)):
            if page not in self._pages:
                self._pages[page] = bytearray(self._real_bytes(page * PAGE, PAGE))
            self._pages[page][in_page] = view[in_buffer]
        self._position += len(view)
        self.size = max(self.size, self._position)
        return len(view)

    def close(self) -> None:
        self._real.close()
        super().close()

    def commit(self) -> None:
        old_size = self.path.stat().st_size
        size = max(self.size, old_size)  # never shrink, so that only changed pages need saving
        overwritten = [page for page in sorted(self._pages) if page * PAGE < old_size]
        old_bytes = b"".join(self._real_bytes(page * PAGE, PAGE) for page in overwritten)
        journal = journal_path(self.path)
        saved: dict[str, np.ndarray] = {
            "size": np.array([old_size], np.int64),
            "pages": np.array(overwritten, np.int64),
            "bytes": np.frombuffer(old_bytes, np.uint8).reshape(-1, PAGE),
        }
        files.write_whole(journal, safetensors.numpy.save(saved))
        try:
            _write_pages(self.path, self._pages, size)
        except BaseException:
            roll_back(self.path)
            raise
        _discard(journal)

    def _real_bytes(self, offset: int, count: int) -> bytes:
        self._real.seek(offset)
        return self._real.read(count).ljust(count, b"\0")

    def _spans(self, count: int) -> Iterator[tuple[int, slice, slice]]:
        """Yield each page of the next `count` bytes, with their place in the page and in a buffer."""
        start = self._position
        stop = self._position + count
        for page in range(start // PAGE, -(-stop // PAGE)):
            low = max(start, page * PAGE)
            high = min(stop, (page + 1) * PAGE)
            yield page, slice(low - page * PAGE, high - page * PAGE), slice(low - start, high - start)


def journal_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f"{path.name}.journal")  # visible, so that it is moved along with the file


def roll_back(path: Path) -> None:
    journal = journal_path(path)
    if not journal.exists():
        return
    if path.exists():
        saved = safetensors.numpy.load(journal.read_bytes())
        pages = dict(zip(saved["pages"].tolist(), saved["bytes"], strict=True))
        _write_pages(path, pages, int(saved["size"][0]))
    _discard(journal)


def _write_pages(path: Path, pages: dict[int, Any], size: int) -> None:
    with path.open("r+b") as file:
        file.truncate(size)
        for page in sorted(pages):
            file.seek(page * PAGE)
            file.write(bytes(pages[page])[: max(0, size - page * PAGE)])
    files.sync(path)


def _discard(journal: Path) -> None:
    journal.unlink()
    files.sync(journal.parent)
