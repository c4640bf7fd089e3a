"""Label tables as datasets."""

import os
import posixpath
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mpcache.data.columns import Columns
from mpcache.data.dataset import MAX_CLASSES, MAX_IMAGES, SPLIT_NAMES, Dataset, Item, Skipped
from mpcache.data.formats import has_image_suffix
from mpcache.data.label_cells import LabelCells, listed_labels, marked_labels, numeric_labels, single_labels
from mpcache.data.table_rows import Record, read_records
from mpcache.data.targets import label_of, names_in
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log
from mpcache.specs import CLASSIFICATION, MULTILABEL, REGRESSION

USUAL_SUFFIXES = (".jpg", ".JPG", ".jpeg", ".JPEG", ".png", ".PNG", ".tif", ".tiff", ".webp", ".bmp")


def read_table(table: Path, root: Path, columns: Columns, task: str, separator: str | None) -> Dataset:
    records = list(_checked_records(table, columns, task))
    names = records[0].label_columns if records else []
    cells = LabelCells(table, names, [r.line for r in records], [r.labels for r in records])
    is_listed = task == MULTILABEL and len(names) == 1
    readers = {CLASSIFICATION: single_labels, MULTILABEL: marked_labels, REGRESSION: numeric_labels}
    labels = listed_labels(cells, separator) if is_listed else readers[task](cells)

    dataset = Dataset(root, [], task=task, quantities=names if task == REGRESSION else [])
    line_without_split = None
    for record, label in zip(records, labels, strict=True):
        if label is None:
            dataset.skipped.append(Skipped(record.path, f"no label on line {record.line}"))
            continue
        if not record.split:
            line_without_split = line_without_split or record.line
        elif record.split.lower() not in SPLIT_NAMES:
            raise MpcacheError(
                f"{table}, line {record.line}: unknown split {record.split!r}. Use train, val or test, or "
                "ignore the column with --split-column none."
            )
        split = SPLIT_NAMES.get(record.split.lower(), "")
        dataset.items.append(Item(_normal_path(record.path), sys.intern(label), split, record.group))
    if not dataset.items:
        raise MpcacheError(f"{table} lists no image with a label.")
    if line_without_split and any(item.split for item in dataset.items):
        raise MpcacheError(
            f"{table}, line {line_without_split}: the split is empty, though other rows have one. "
            "Fill it in with train, val or test."
        )
    distinct = list(dict.fromkeys(dataset.items))
    if len(distinct) < len(dataset.items):
        log.warning("%s: %d repeated rows count once.", table, len(dataset.items) - len(distinct))
    items = [_with_name_on_disk(root, item) for item in distinct]
    dataset.items = _one_row_an_image(items) if is_listed else items
    return dataset


def _checked_records(table: Path, columns: Columns, task: str) -> Iterator[Record]:
    classes: set[str] = set()
    for count, record in enumerate(read_records(table, columns), 1):
        text = "".join(map("".join, record.labels))
        if not record.path or any(mark in record.path + text for mark in "\0\n"):
            raise MpcacheError(
                f"{table}, line {record.line}: the path is empty, or a cell holds a line break or a NUL. "
                "Correct or remove the row."
            )
        if task == CLASSIFICATION and text:
            classes.add(text)
        if len(classes) > MAX_CLASSES or count > MAX_IMAGES:
            raise MpcacheError(
                f"{table} passes the limit of {MAX_CLASSES:,} classes or {MAX_IMAGES:,} images at line "
                f"{record.line}. Is --label-column the right column?"
            )
        yield record


def _one_row_an_image(items: list[Item]) -> list[Item]:
    """A table may give each of an image's labels its own row."""
    names: dict[Item, list[str]] = {}
    for item in items:
        names.setdefault(item._replace(label=""), []).extend(names_in(MULTILABEL, item.label))
    return [item._replace(label=label_of(MULTILABEL, found)) for item, found in names.items()]


def _normal_path(path: str) -> str:
    path = path.replace("\\", "/")
    return path if ".." in path else posixpath.normpath(path)  # `..` after a link is not the parent


def _with_name_on_disk(root: Path, item: Item) -> Item:
    """macOS decomposes accents in file names and most editors compose them; tables of ids omit suffixes."""
    has_suffix = has_image_suffix(item.path)
    if (item.path.isascii() and has_suffix) or os.path.exists(root / item.path):
        return item
    forms = {unicodedata.normalize(form, item.path) for form in ("NFC", "NFD")}
    names = [form + suffix for form in forms for suffix in ([""] if has_suffix else USUAL_SUFFIXES)]
    found = [name for name in sorted(names) if os.path.exists(root / name)]
    if len({os.path.splitext(name)[1].lower() for name in found}) > 1:
        raise MpcacheError(f"{item.path} could be any of {some_of(found)}. Add the suffix in the table.")
    return item._replace(path=found[0]) if found else item
