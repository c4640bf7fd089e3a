"""Sources that a program holds: a DataFrame, an indexable dataset, or a dictionary of those by split.

A config holds only plain values. So for the length of a call, such a source stands behind the path `ROOT`.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from mpcache.data.encoding import encoded
from mpcache.data.formats import UnreadableImageError
from mpcache.data.samples import SampleReader
from mpcache.errors import MpcacheError
from mpcache.specs import Json

ROOT = Path("<in memory>/dataset")

_one_at_a_time = threading.RLock()  # a user's dataset may not bear threads


@dataclass
class MemoryReader(SampleReader):
    """Reads the image of a row. Its key is the row's index, after the name of any split: train/17."""

    parts: dict[str, Any]  # the rows, by the name of their split; the name is empty if there is none
    image_column: str = "image"

    def row(self, key: str) -> Json:
        part, _, index = key.rpartition("/")
        with _one_at_a_time:
            row = self.parts[part][int(index)]
        if isinstance(row, Mapping):
            return {str(name): value for name, value in row.items()}
        return dict(zip(("image", "label"), row if isinstance(row, tuple | list) else [row], strict=False))

    def keys(self, part: str) -> list[str]:
        return [f"{part}/{index}".removeprefix("/") for index in range(len(self.parts[part]))]

    def read(self, key: str) -> bytes:
        try:
            image = self.row(key)[self.image_column]
        except (LookupError, ValueError):
            raise UnreadableImageError("it was in a program's memory, and is not there now") from None
        return encoded(image)

    def stamp(self, key: str) -> int:
        return xxhash.xxh3_64_intdigest(self.read(key))

    def place(self, key: str) -> str:
        return f"Image {key} of the dataset"


_mounted: ContextVar[MemoryReader | None] = ContextVar("mounted", default=None)


@contextmanager
def mounted(source: Any) -> Iterator[str | os.PathLike[str]]:
    """Yield the path that stands for the source in this block. A path stands for itself."""
    if isinstance(source, str | os.PathLike):
        yield source
        return
    parts = source if isinstance(source, Mapping) else {"": source}
    token = _mounted.set(MemoryReader({str(name): _rows_of(part) for name, part in parts.items()}))
    try:
        yield ROOT
    finally:
        _mounted.reset(token)


def mounted_reader() -> MemoryReader:
    return _mounted.get() or MemoryReader({})


def _rows_of(part: Any) -> Any:
    if hasattr(part, "iloc"):  # pandas indexes by name, not by position
        return part.to_dict("records") if hasattr(part, "columns") else part.tolist()
    if hasattr(part, "to_dicts"):  # Polars
        return part.to_dicts()
    if isinstance(part, str | bytes) or not (hasattr(part, "__len__") and hasattr(part, "__getitem__")):
        raise MpcacheError(
            "The source must be a path, a DataFrame, or a dataset of (image, label) that has a length and "
            f"can be indexed. It is a {type(part).__name__}."
        )
    return part
