"""Atomic edits to one file, for a library that has none.

The library works on a `DraftFile`, which holds its writes in memory. `commit` saves the pages that will
change in a journal beside the file, then changes them. While the journal exists, `roll_back` restores
the file.
"""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from mpcache.runtime import files

PAGE = 4096


class DraftFile(io.RawIOBase):
    """A file as it would be after some writes. Bytes past the real end read as zeros."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self.size = size
        self._real = path.open("rb", buffering=0)
        self._pages: dict[int, bytearray] = {}
        self._position = 0

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        )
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
        data = b""
        while len(data) < count and (more := self._real.read(count - len(data))):
            data += more
        return data.ljust(count, b"\0")

    def _spans(self, count: int) -> list[tuple[int, slice, slice]]:
        start = self._position
        stop = self._position + count
        spans = []
        for page in range(start // PAGE, -(-stop // PAGE)):
            low = max(start, page * PAGE)
            high = min(stop, (page + 1) * PAGE)
            spans.append(
                (page, slice(low - page * PAGE, high - page * PAGE), slice(low - start, high - start))
            )
        return spans


def journal_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f"{path.name}.journal")  # visible, so that it is moved along with the file


def roll_back(path: Path) -> None:
    journal = journal_path(path)
    if not journal.exists():
        return
    if path.exists():
        saved = safetensors.numpy.load(journal.read_bytes())
        _write_pages(
            path, dict(zip(saved["pages"].tolist(), saved["bytes"], strict=True)), int(saved["size"][0])
        )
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
