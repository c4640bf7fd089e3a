"""Reading the labels of a source that a program holds, by the rules of label tables."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpcache.config.inputs import SourceConfig
from mpcache.data.columns import Columns
from mpcache.data.containers import resolved
from mpcache.data.dataset import SPLIT_NAMES, Dataset, Item
from mpcache.data.encoding import encoded
from mpcache.data.formats import UnreadableImageError
from mpcache.data.in_memory import ROOT, MemoryReader, mounted_reader
from mpcache.data.records import Record, named_records
from mpcache.data.samples import content_hash
from mpcache.data.tables import labelled_rows, read_table
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import progress
from mpcache.specs import Json

READ_TWICE = 24  # rows; a random mirroring leaves half of them the same
LAYOUT = "a dataset in memory"


def read_held_rows(config: SourceConfig) -> Dataset:
    """Rows of named values that hold paths are an ordinary table. Other images are known by their index."""
    reader = mounted_reader()
    keys = _checked_keys(reader, config)
    if unknown := [name for name in reader.parts if name and name.lower() not in SPLIT_NAMES]:
        raise MpcacheError(f"The keys of the source must be train, val or test, not {some_of(unknown)}.")
    rows = reader.parts[keys[0].rpartition("/")[0]]
    if isinstance(rows[0], dict) and isinstance(rows[0][reader.image_column], str | os.PathLike):
        root = resolved(config.root or Path())
        dataset = read_table(ROOT, root, config, lambda columns: _records(reader, config, columns, None))
    else:
        contents: dict[str, bytes] = {}
        dataset = labelled_rows(
            ROOT, ROOT, config, lambda columns: _records(reader, config, columns, contents)
        )
        dataset.items = [item._replace(content=contents[item.path]) for item in dataset.items]
    if not dataset.items:
        raise MpcacheError("The dataset has no image with a label.")
    return replace(dataset, layout=LAYOUT)


def read_held_images(config: SourceConfig) -> Dataset:
    """Read the images alone."""
    return Dataset(
        ROOT, [Item(key, "", "") for key in _checked_keys(mounted_reader(), config)], layout=LAYOUT
    )


def plain_rows() -> Iterator[Json]:
    """Yield all rows as JSON would hold them, each with the split of its part if that has one."""
    reader = mounted_reader()
    for part, rows in reader.parts.items():
        for key in reader.keys(part):
            row = {name: _named(_plain(value), _class_names(rows, name)) for name, value in reader.row(key).items()}
            yield row | ({"split": part} if part else {})


def _checked_keys(reader: MemoryReader, config: SourceConfig) -> list[str]:
    """Tell the reader which column holds the images, and return the keys of all rows."""
    if not (keys := [key for part in reader.parts for key in reader.keys(part)]):
        raise MpcacheError("The dataset is empty.")
    first = reader.row(keys[0])
    found = Columns.of(config).matching("path", list(first))
    # Beside the image itself, a column of file names only says where it came from.
    found = [name for name in found if not isinstance(first[name], str | os.PathLike)] or found
    if len(found) != 1:
        raise MpcacheError(
            f"Name the dataset's column of images with path_column. It has {some_of(first, 12)}."
        )
    reader.image_column = found[0]
    if any(_content(reader, key) != _content(reader, key) for key in keys[:READ_TWICE]):
        raise MpcacheError(
            "The dataset gives another image each time that it is read. Leave out its random transforms: "
            "mpcache resizes, augments and normalises images itself."
        )
    return keys


def _records(
    reader: MemoryReader, config: SourceConfig, columns: Columns, contents: dict[str, bytes] | None
) -> Iterator[Record]:
    """If `contents` is given, a row's key takes the place of its image, whose hash is put there."""
    columns = replace(columns, path=reader.image_column)
    for part, rows in reader.parts.items():
        with progress("Reading labels", len(rows)) as advance:
            for index, key in enumerate(reader.keys(part)):
                row = reader.row(key)
                if contents is not None:
                    contents[key], row[reader.image_column] = _content(reader, key, row), key
                entry, marks = _plain_entry(row, rows, config.task)
                [record] = named_records(
                    ROOT, [(index, entry)], replace(columns, marks=marks or columns.marks)
                )
                yield record._replace(split=part or record.split)
                advance(1)


def _plain_entry(row: Json, rows: Any, task: str) -> tuple[Json, tuple[str, ...]]:
    """Return a row as JSON would hold it. A vector of labels becomes columns, which are returned too."""
    entry = {name: _named(_plain(value), _class_names(rows, name)) for name, value in row.items()}
    label = row.get("label", "")
    is_vector = np.ndim(label) == 1 and (
        task == "regression"
        or (task == "multilabel" and hasattr(label, "shape") and set(_plain(label)) <= {0, 1})
    )
    if not is_vector:
        return entry, ()
    values = _plain(label)
    names = _class_names(rows, "label")
    names = names if len(names) == len(values) else [str(number) for number in range(len(values))]
    return entry | dict(zip(names, values, strict=True)), tuple(names)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | set | list):
        return list(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _class_names(rows: Any, column: str) -> list[str]:
    """The names that Hugging Face or torchvision keeps for a column's numbers, if there are any."""
    if isinstance(features := getattr(rows, "features", None), dict):
        feature = features.get(column)
        return getattr(getattr(feature, "feature", feature), "names", [])
    while hasattr(rows, "indices") and hasattr(rows, "dataset"):  # PyTorch's Subset
        rows = rows.dataset
    names = getattr(rows, "classes", None)
    if column != "label" or not isinstance(names, list) or getattr(rows, "target_transform", None):
        return []
    return names if names and isinstance(names[0], str) else []


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(inner, names) for inner in value]
    if not names or type(value) is not int:
        return value
    if value >= len(names):
        raise MpcacheError(f"The dataset has the label {value}, and names only {len(names)} classes.")
    return names[value] if value >= 0 else None  # Hugging Face marks a secret label with -1


def _content(reader: MemoryReader, key: str, row: Json | None = None) -> bytes:
    """An unreadable image has no hash. It is reported when the images are checked."""
    try:
        with reader.reading(key):
            return content_hash(encoded(row[reader.image_column]) if row else reader.read(key))
    except UnreadableImageError:
        return b""
