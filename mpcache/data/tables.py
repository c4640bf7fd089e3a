"""Label tables as datasets."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from mpcache.config.choices import DECIMAL_MARKS
from mpcache.config.inputs import SourceConfig
from mpcache.data.columns import NO_COLUMN, Columns, MissingColumnError, NoLabelTableError
from mpcache.data.containers import exists
from mpcache.data.dataset import MAX_CLASSES, MAX_IMAGES, SPLIT_NAMES, Dataset, Item, Skipped
from mpcache.data.formats import has_image_suffix
from mpcache.data.label_cells import LabelCells, listed_labels, marked_labels, single_labels
from mpcache.data.locating import located, name_on_disk, normal_path
from mpcache.data.numbers import numeric_labels
from mpcache.data.records import Record
from mpcache.data.spelling import appearance, without_invisible
from mpcache.data.table_rows import TOTALS, read_records
from mpcache.errors import MpcacheError
from mpcache.progress import log
from mpcache.tasks import MULTILABEL, TASKS, Task

Reader = Callable[[Columns], Iterable[Record]]


def read_table(
    table: Path,
    root: Path,
    config: SourceConfig,
    read: Reader | None = None,
    start: str = "",
    other_root: Path | None = None,
) -> Dataset:
    """Read a table whose paths start from `root`, or from its folder `start`, or else from `other_root`."""
    dataset = labelled_rows(table, root, config, read or partial(read_records, table))
    if not dataset.items:
        raise NoLabelTableError(f"{table} lists no image with a label.")
    distinct = list(dict.fromkeys(dataset.items))
    if len(distinct) < len(dataset.items):
        log.warning("%s: %d repeated rows count once.", table, len(dataset.items) - len(distinct))
    if other_root and not _any_in(root, distinct) and _any_in(other_root, distinct):
        log.info("The table's paths start from %s, as the cache's do.", other_root)
        dataset.root = other_root
    items = located(distinct, table, dataset.root, start)
    dataset.items = _one_row_an_image(items) if dataset.task == MULTILABEL else items
    return dataset


def labelled_rows(table: Path, root: Path, config: SourceConfig, read: Reader) -> Dataset:
    """Turn a table's records into items, with their paths as written."""
    task, columns = TASKS[config.task], Columns.of(config)
    if table.name == "_classes.csv" and not columns.label:  # Roboflow's, where `target` would be a class
        columns = replace(columns, label=NO_COLUMN)
    try:
        records = list(_checked_records(table, root, read(columns), task))
    except MissingColumnError as error:
        if error.role != "label" or config.label_column or len(error.unused) < 2 or not task.has_classes:
            raise
        # The other columns may each mark one class.
        records = _records_of_marks(table, root, partial(read, replace(columns, marks=error.unused)))
        if not records:
            raise
    names = records[0].label_columns if records else []
    cells = LabelCells(table, names, [r.line for r in records], [r.labels for r in records])
    is_listed = task.has_classes and not task.has_one_label and len(names) == 1
    if not task.has_classes:
        mark = DECIMAL_MARKS.get(config.decimal_mark or "")
        labels = numeric_labels(cells, mark, records[0].separator if records else "")
    elif task.has_one_label:
        labels = single_labels(cells.with_equal_numbers_merged())
    elif is_listed:
        labels = listed_labels(cells.with_equal_numbers_merged(), config.label_separator)
    else:
        labels = marked_labels(cells)
    dataset = Dataset(
        root, [], task=task, quantities=[] if task.has_classes else names, layout=f"the table {table.name}"
    )
    line_without_split = None
    for record, label in zip(records, labels, strict=True):
        if label is None:
            dataset.skipped.append(Skipped(record.path, f"no label on line {record.line}"))
            continue
        split_name = without_invisible(record.split).lower()
        if not split_name:
            line_without_split = line_without_split or record.line
        elif split_name not in SPLIT_NAMES:
            raise MpcacheError(
                f"{table}, line {record.line}: unknown split {record.split!r}. Use train, val or test, or "
                "ignore the column with --split-column none."
            )
        split = SPLIT_NAMES.get(split_name, "")
        dataset.items.append(
            Item(normal_path(record.path), sys.intern(str(label)), split, appearance(record.group))
        )
    if line_without_split and any(item.split for item in dataset.items):
        raise MpcacheError(
            f"{table}, line {line_without_split}: the split is empty, though other rows have one. "
            "Fill it in with train, val or test."
        )
    return dataset


def _any_in(root: Path, items: list[Item]) -> bool:
    return any(not os.path.isabs(item.path) and exists(root / item.path) for item in items)


def _records_of_marks(table: Path, root: Path, read: Callable[[], Iterable[Record]]) -> list[Record]:
    try:
        records = list(_checked_records(table, root, read(), MULTILABEL))
    except MpcacheError:
        return []
    return records if LabelCells(table, [], [], [record.labels for record in records]).are_marks() else []


def _checked_records(table: Path, root: Path, records: Iterable[Record], task: Task) -> Iterator[Record]:
    classes: set[str] = set()
    for count, record in enumerate(records, 1):
        if _is_row_of_totals(record, root):
            log.warning("%s, line %d: this row of totals is left out.", table, record.line)
            continue
        text = "".join(map("".join, record.labels))
        if not record.path or any(mark in record.path + text for mark in "\0\n"):
            raise MpcacheError(
                f"{table}, line {record.line}: the path is empty, or a cell holds a line break or a NUL. "
                "Correct or remove the row."
            )
        if task.has_one_label and text:
            classes.add(text)
        if len(classes) > MAX_CLASSES or count > MAX_IMAGES:
            raise MpcacheError(
                f"{table} passes the limit of {MAX_CLASSES:,} classes or {MAX_IMAGES:,} images at line "
                f"{record.line}. Is --label-column the right column?"
            )
        yield record


def _is_row_of_totals(record: Record, root: Path) -> bool:
    """Detect a totals row: its caption replaces the path, or comes first with a count or nothing as path."""
    has_no_path = record.path == record.first_cell or not record.path.strip("0123456789")
    if not has_no_path or has_image_suffix(record.path) or not TOTALS.fullmatch(record.first_cell):
        return False
    file = root / name_on_disk(root, normal_path(record.path))
    return not exists(file) or file.is_dir()


def _one_row_an_image(items: list[Item]) -> list[Item]:
    """Merge the rows of each image, since a table may give each label its own row."""
    names: dict[Item, list[str]] = {}
    for item in items:
        names.setdefault(item._replace(label=""), []).extend(MULTILABEL.names_in(item.label))
    return [item._replace(label=MULTILABEL.label_of(found)) for item, found in names.items()]
