"""Parquet files with images in a column, as Hugging Face datasets stores them. A member is COLUMN/ROW."""

import json
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from mpcache.errors import import_extra
from mpcache.specs import Json

BATCH_BYTES = 4 * 2**20
KEPT_BYTES = 128 * 2**20  # of the latest batches, over all files

_lock = threading.Lock()
_batches: OrderedDict[tuple["Parquet", str, int, int], Any] = OrderedDict()
_cursor: dict[tuple["Parquet", str, int], Iterator[tuple[int, Any]]] = {}  # in the latest row group


class Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            self._metadata = file.metadata
            schema = file.schema_arrow
        groups = [self._metadata.row_group(n) for n in range(self._metadata.num_row_groups)]
        self._starts = list(accumulate((group.num_rows for group in groups), initial=0))
        self._batch_rows = [max(1, BATCH_BYTES * g.num_rows // max(1, g.total_byte_size)) for g in groups]
        self.image_columns = [field.name for field in schema if _holds_bytes(field.type)]
        self._other_columns = [name for name in schema.names if name not in self.image_columns]
        self.columns = self.image_columns + self._other_columns
        self.class_names = _class_names(schema)

    @cached_property
    def members(self) -> dict[str, None]:
        return {f"{column}/{row}": None for column in self.image_columns for row in range(self._starts[-1])}

    def rows(self, columns: Collection[str]) -> Iterator[Json]:
        """Yield each row's values in these columns. Numbered classes get their names, and -1 is no label."""
        wanted = [name for name in self._other_columns if name in columns]
        with self._open() as file:
            for batch in file.iter_batches(columns=wanted):
                for row in batch.to_pylist():
                    yield {name: with_class_names(row[name], self.class_names.get(name)) for name in row}

    def linked_images(self, column: str) -> dict[int, str]:
        """The paths of the images that the file only names, by row. Hugging Face gives those null bytes."""
        linked = {}
        with self._open(metadata=self._metadata) as file:
            leaves = [leaf.path for leaf in file.schema]
            if f"{column}.path" not in leaves:
                return {}
            for group, start in enumerate(self._starts[:-1]):
                counts = self._metadata.row_group(group).column(leaves.index(f"{column}.bytes")).statistics
                if counts and counts.has_null_count and not counts.null_count:
                    continue
                cells = (cell for batch in self._stream(column, group) for cell in batch.to_pylist())
                for row, cell in enumerate(cells, start):
                    if cell and cell["path"] and not cell["bytes"]:
                        linked[row] = cell["path"]
        return linked

    def read(self, name: str) -> bytes:
        column, _, number = name.rpartition("/")
        if not (column in self.image_columns and number.isdecimal() and int(number) < self._starts[-1]):
            raise KeyError(name)
        group = bisect_right(self._starts, int(number)) - 1
        batch, position = divmod(int(number) - self._starts[group], self._batch_rows[group])
        with _lock:
            value = self._batch(column, group, batch)[position].as_py()
        data = value["bytes"] if isinstance(value, dict) else value
        if not data:
            raise ValueError("this row holds no image")
        return data

    def _batch(self, column: str, group: int, number: int) -> Any:
        """A row group can only be read from its start, so the latest one is kept open."""
        place = (self, column, group)
        while (*place, number) not in _batches:
            if place not in _cursor:
                _cursor.clear()
                _cursor[place] = enumerate(self._stream(column, group))
            reached, batch = next(_cursor[place], (None, None))
            if reached is None or reached > number:
                _cursor.clear()
                continue
            _batches[*place, reached] = batch
            while len(_batches) > 1 and sum(kept.nbytes for kept in _batches.values()) > KEPT_BYTES:
                _batches.popitem(last=False)
        return _batches[*place, number]

    def _stream(self, column: str, group: int) -> Iterator[Any]:
        rows = self._batch_rows[group]
        left = self._starts[group + 1] - self._starts[group]
        with self._open(metadata=self._metadata) as file:
            for batch in file.iter_batches(rows, [group], [column], use_threads=False):
                if len(batch) != min(rows, left):
                    break
                left -= len(batch)
                yield batch.column(0)
        if left:
            raise ValueError("a row group lacks some of its rows")

    def _open(self, **options: object) -> Any:
        parquet = import_extra("pyarrow.parquet", "parquet", f"{self._path} is a Parquet file, which")
        return parquet.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False, **options)


def _holds_bytes(kind: Any) -> bool:
    if str(kind).startswith("struct") and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return str(kind) in ("binary", "large_binary", "binary_view")


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Read the names of each ClassLabel column, or of each column of lists of them."""
    names = {}
    with suppress(KeyError):
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(feature.get("names"), list):
                names[column] = feature["names"]
    return names


def with_class_names(value: Any, names: list[str] | None) -> Any:
    """Give class numbers their names. Hugging Face marks a secret label with -1."""
    if isinstance(value, list):
        return [with_class_names(inner, names) for inner in value]
    if not names or type(value) is not int:
        return value
    if value >= len(names):
        raise ValueError(f"it has the label {value}, but names only {len(names)} classes")
    return names[value] if value >= 0 else None
