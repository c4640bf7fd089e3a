"""Label tables as datasets: what their cells mean."""

import os
import posixpath
import sys
import unicodedata
from pathlib import Path

from mpcache.data.dataset import MAX_CLASSES, MAX_IMAGES, SPLIT_NAMES, Dataset, Item, Skipped
from mpcache.data.formats import has_image_suffix
from mpcache.data.table_rows import Columns, read_records
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log

USUAL_SUFFIXES = (".jpg", ".JPG", ".jpeg", ".JPEG", ".png", ".PNG", ".tif", ".tiff", ".webp", ".bmp")


def read_table(table: Path, root: Path, columns: Columns) -> Dataset:
    dataset = Dataset(root, [])
    labels: set[str] = set()
    line_without_split = None
    for line, record in read_records(table, columns):
        path, label, split = record["path"], record["label"], record.get("split", "")
        if not path or any(mark in path + label for mark in "\0\n"):
            raise MpcacheError(
                f"{table}, line {line}: the path is empty, or a cell holds a line break or a NUL. "
                "Correct or remove the row."
            )
        if not label:
            dataset.skipped.append(Skipped(path, f"no label on line {line}"))
            continue
        if not split:
            line_without_split = line_without_split or line
        elif split.lower() not in SPLIT_NAMES:
            raise MpcacheError(
                f"{table}, line {line}: unknown split {split!r}. Use train, val or test, or ignore the "
                "column with --split-column none."
            )
        labels.add(label)
        split = SPLIT_NAMES.get(split.lower(), "")
        dataset.items.append(Item(_normal_path(path), sys.intern(label), split, record.get("group", "")))
        if len(labels) > MAX_CLASSES or len(dataset.items) > MAX_IMAGES:
            raise MpcacheError(
                f"{table} passes the limit of {MAX_CLASSES:,} classes or {MAX_IMAGES:,} images at line "
                f"{line}. Is --label-column the right column?"
            )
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
    dataset.items = [_with_name_on_disk(root, item) for item in distinct]
    return dataset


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
