"""Reading the labels of a source that a program holds, by the rules of label tables."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, starmap
from pathlib import Path
from typing import Any

from mpcache.config.inputs import SourceConfig
from mpcache.data.containers import resolved
from mpcache.data.containers.parquet import with_class_names
from mpcache.data.dataset import SPLIT_NAMES, Dataset, Item, Skipped
from mpcache.data.formats import UnreadableImageError
from mpcache.data.images.samples import IN_MEMORY, MemoryReader, content_hash, encoded
from mpcache.data.tables.columns import Columns, Record, Table
from mpcache.data.tables.datasets import labelled_rows, normal_path, read_table
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import progress
from mpcache.specs import Json

FIRST_ROWS = 24  # these are read twice, and a random mirroring leaves half of them the same
LAYOUT = "a dataset in memory"
NAME = Path(IN_MEMORY)


def read_held_rows(reader: MemoryReader, config: SourceConfig) -> Dataset:
    """Rows of named values that hold paths are an ordinary table. Other images are known by their index."""
    first_rows = _first_rows(reader, config)
    if unknown := [name for name in reader.parts if name and name.lower() not in SPLIT_NAMES]:
        raise MpcacheError(f"The keys of the source must be train, val or test, not {shortlist(unknown)}.")
    labels = _Labels(reader, _vector_column(first_rows, config), _holds_paths(reader, first_rows))
    if labels.of_paths:
        dataset = read_table(NAME, resolved(config.root or Path()), config, labels.records)
    else:
        dataset = replace(labelled_rows(NAME, NAME, config, labels.records), memory=reader)
        dataset.items = [item._replace(content=labels.contents[item.path]) for item in dataset.items]
        dataset.pool = [item._replace(content=labels.contents[item.path]) for item in dataset.pool]
    if not dataset.items:
        raise MpcacheError("The dataset has no image with a label.")
    dataset.skipped += starmap(Skipped, labels.unreadable.items())
    names = _class_names(next(iter(reader.parts.values())), "label")
    if dataset.task.has_classes and 2 * len(dataset.classes) < len(names):
        dataset.warnings.append(
            f"The dataset names {len(names):,} classes, and its labels are only "
            f"{shortlist(dataset.classes)}. Check that those names belong to these labels."
        )
    return replace(dataset, layout=LAYOUT)


def read_held_images(reader: MemoryReader, config: SourceConfig) -> Dataset:
    """Read the images alone."""
    keys = [key for part in reader.parts for key in reader.keys(part)]
    if not _holds_paths(reader, _first_rows(reader, config)):
        return Dataset(NAME, [Item(key, "", "") for key in keys], memory=reader, layout=LAYOUT)
    paths = dict.fromkeys(normal_path(str(reader.row(key)[reader.image_column])) for key in keys)
    return Dataset(resolved(config.root or Path()), [Item(path, "", "") for path in paths], layout=LAYOUT)


def plain_rows(reader: MemoryReader) -> Iterator[Json]:
    """Yield all rows as JSON would hold them, each with the split of its part if that has one."""
    for part, rows in reader.parts.items():
        for key in reader.keys(part):
            row = _plain_row(reader.row(key), rows)
            yield row | ({"split": part} if part else {})


def _first_rows(reader: MemoryReader, config: SourceConfig) -> list[Json]:
    """Return the first readable rows, by which the reader is told which column holds the images."""
    rows = {}
    for key in islice((key for part in reader.parts for key in reader.keys(part)), FIRST_ROWS):
        with suppress(OSError):
            rows[key] = reader.row(key)
    first = next(iter(rows.values()), None)
    if not first:
        raise MpcacheError("The dataset is empty, or its rows cannot be read.")
    found = Columns.of(config).matching("path", list(first))
    # Beside the image itself, a column of file names only says where it came from.
    found = [name for name in found if not isinstance(first[name], str | os.PathLike)] or found
    if len(found) != 1:
        raise MpcacheError(
            f"Name the dataset's column of images with path_column. It has {shortlist(first, 12)}."
        )
    column = found[0]
    reader.image_column = column
    if any(_content(row.get(column)) != _content(reader.row(key).get(column)) for key, row in rows.items()):
        raise MpcacheError(
            "The dataset gives another image each time that it is read. Leave out its random transforms: "
            "mpcache resizes, augments and normalises images itself."
        )
    return list(rows.values())


def _holds_paths(reader: MemoryReader, rows: list[Json]) -> bool:
    """Whether the rows are those of a table: each has named values, and any image in them is a path."""
    images = [row.get(reader.image_column) for row in rows]
    parts = reader.parts.values()
    is_named = all(isinstance(part, list) and all(isinstance(row, dict) for row in part) for part in parts)
    return is_named and all(isinstance(image, str | os.PathLike | float | None) for image in images)


def _vector_column(rows: list[Json], config: SourceConfig) -> str | None:
    """The column of labels, if it has a number for each target, or a 0 or 1 for each class."""
    name = next(iter(Columns.of(config).matching("label", list(rows[0]))), "")
    labels = [_plain(row.get(name)) for row in rows]
    if not all(isinstance(label, list) and len(label) == len(labels[0]) for label in labels):
        return None
    are_marks = len(labels[0]) > 1 and all(value in (0, 1) for label in labels for value in label)
    return name if config.task == "regression" or (config.task == "multilabel" and are_marks) else None


@dataclass
class _Labels:
    reader: MemoryReader
    vector_column: str | None
    of_paths: bool  # otherwise, a row's key takes the place of its image
    contents: dict[str, bytes] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)

    def records(self, columns: Columns) -> Iterator[Record]:
        columns = replace(columns, path=self.reader.image_column)
        for part, rows in self.reader.parts.items():
            with progress("Reading labels", len(rows)) as advance:
                for index, key in enumerate(self.reader.keys(part)):
                    try:
                        record = self._record(index, key, rows, columns)
                        yield record._replace(split=part or record.split)
                    except OSError as error:  # such as Pillow's, for a damaged file
                        self.unreadable[key] = str(error)
                    advance(1)

    def _record(self, index: int, key: str, rows: Any, columns: Columns) -> Record:
        row = self.reader.row(key)
        image_column = self.reader.image_column
        if not self.of_paths:
            self.contents[key] = _content(row.get(image_column))
            row[image_column] = key
        entry = _plain_row(row, rows)
        if self.vector_column:  # each of its entries becomes a column
            values = _plain(row[self.vector_column])
            names = _class_names(rows, self.vector_column)
            names = names if len(names) == len(values) else list(map(str, range(len(values))))
            entry = entry | dict(zip(names, values, strict=True))
            columns = replace(columns, marks=tuple(names))
        return next(Table(NAME, None, [(index, entry)]).records(columns))


def _plain_row(row: Json, rows: Any) -> Json:
    plain = {name: _plain(value) for name, value in row.items()}
    try:
        return {name: with_class_names(value, _class_names(rows, name)) for name, value in plain.items()}
    except ValueError as error:
        raise MpcacheError(f"The dataset cannot be read: {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | set | list):
        return list(map(_plain, value))
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values; it need not be installed
        return None
    return value.tolist() if hasattr(value, "tolist") else value


def _class_names(rows: Any, column: str) -> list[str]:
    """The names that Hugging Face or torchvision keeps for a column's numbers, if there are any."""
    features = getattr(rows, "features", None)
    if isinstance(features, dict):
        feature = features.get(column)
        return getattr(getattr(feature, "feature", feature), "names", [])
    while hasattr(rows, "indices") and hasattr(rows, "dataset"):  # PyTorch's Subset
        rows = rows.dataset
    names = getattr(rows, "classes", None)
    if column != "label" or not isinstance(names, list) or getattr(rows, "target_transform", None):
        return []
    return names if names and isinstance(names[0], str) and len(set(names)) == len(names) else []


def _content(image: Any) -> bytes:
    """An unreadable image has no hash. It is reported when the images are checked."""
    try:
        return content_hash(encoded(image))
    except (OSError, UnreadableImageError):
        return b""
