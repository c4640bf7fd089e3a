"""The images of a source that a program holds: a DataFrame, an indexable dataset, or a
dictionary of those.
"""

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from mpcache.data.encoding import encoded
from mpcache.data.formats import UnreadableImageError
from mpcache.data.samples import SampleReader
from mpcache.errors import MpcacheError
from mpcache.specs import Json

IN_MEMORY = "<in memory>/dataset"  # what messages and stored files call such a source

_one_at_a_time = threading.RLock()  # a user's dataset may not bear threads


@dataclass
class MemoryReader(SampleReader):
    """Reads the image of a row. Its key is the row's index, after the name of any split: train/17."""

    parts: dict[str, Any]  # the rows, by the name of their split; the name is empty if there is none
    image_column: str = "image"

    @classmethod
    def of(cls, source: Any) -> Self:
        parts = source if isinstance(source, Mapping) else {"": source}
        return cls({str(name): _indexable(part) for name, part in parts.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        """The rows are never sent to another process. Each rank has its own."""
        return MemoryReader, ({}, self.image_column)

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
        with suppress(LookupError, ValueError):
            image = self.row(key)[self.image_column]
            if isinstance(image, str | os.PathLike):
                return os.fspath(image)
        return f"Image {key}"


def _indexable(part: Any) -> Any:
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
