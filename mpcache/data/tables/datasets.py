"""Label tables as datasets: finding the files that their rows mean."""

import os
import posixpath
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from mpcache.config.inputs import SourceConfig
from mpcache.data.containers import exists
from mpcache.data.dataset import MAX_CLASSES, MAX_IMAGES, SPLIT_NAMES, Dataset, Item, Unlabelled
from mpcache.data.formats import has_image_suffix
from mpcache.data.listing import find_images, split_of_path
from mpcache.data.spelling import appearance, without_invisible
from mpcache.data.tables.columns import NO_COLUMN, Columns, MissingColumnError, NoLabelTableError, Record
from mpcache.data.tables.delimited import TOTALS
from mpcache.data.tables.label_cells import LabelCells, parse_labels
from mpcache.data.tables.reading import read_records
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import log
from mpcache.tasks import MULTILABEL, TASKS, Task

USUAL_SUFFIXES = (".jpg", ".JPG", ".jpeg", ".JPEG", ".png", ".PNG", ".tif", ".tiff", ".webp", ".bmp")
MORE_SUFFIXES = (".dcm", ".heic", ".HEIC")
UPLOAD_MARK = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts this before the name of an uploaded file
Reader = Callable[[Columns], Iterable[Record]]


def normal_path(path: str) -> str:
    path = path.replace("\\", "/")
    return path if ".." in path else posixpath.normpath(path)  # `..` after a link is not the parent


def name_on_disk(root: Path, path: str) -> str:
    """Find the file's name on disk, which may differ in Unicode form (macOS) or have an added suffix."""
    if (path.isascii() and has_image_suffix(path)) or exists(root / path):
        return path
    spellings = (path, without_invisible(path))
    forms = {unicodedata.normalize(form, spelling) for form in ("NFC", "NFD") for spelling in spellings}
    for suffixes in (USUAL_SUFFIXES, MORE_SUFFIXES):
        names = [form + suffix for form in forms for suffix in ([""] if has_image_suffix(form) else suffixes)]
        found = [name for name in sorted(names) if exists(root / name)]
        if len({os.path.splitext(name)[1].lower() for name in found}) > 1:
            raise MpcacheError(f"{path} could be any of {shortlist(found)}. Add the suffix in the table.")
        if found:
            return found[0]
    return path


def located(items: list[Item], table: Path, root: Path, start: str = "") -> list[Item]:
    """Give the items their paths from `root`. The table's own paths may start from its folder `start`.

    Files are searched for only if no path leads to one. A single missing file must not get a namesake.
    """
    for folder in dict.fromkeys((start, "")):
        found = [item._replace(path=name_on_disk(root, posixpath.join(folder, item.path))) for item in items]
        if any(exists(root / item.path) and not os.path.isdir(root / item.path) for item in found):
            return found
    index = _Index(find_images(root))
    splits = {item.path: item.split or split_of_path(posixpath.join(start, table.name)) for item in items}
    matches = {path: index.matches(path, split) for path, split in splits.items()}
    meaning: dict[str, str] = {}
    for path, files in matches.items():
        if len(files) > 1:
            raise MpcacheError(
                f"{table}: {path} could be any of {shortlist(files)}. Give their folder with --root."
            )
        if files and meaning.setdefault(files[0], path) != path:
            raise MpcacheError(
                f"{table}: both {meaning[files[0]]} and {path} could be {files[0]}. Correct the paths."
            )
    if meaning:
        file, path = next(iter(meaning.items()))
        log.info("The images are matched by their names, such as %s to %s.", path, file)
    return [item._replace(path=next(iter(matches[item.path]), item.path)) for item in items]


class _Index:
    def __init__(self, images: Iterable[str]) -> None:
        self._by_name = defaultdict(list)
        self._folders = set()
        for path in images:
            *folders, name = _comparable(path).split("/")
            self._folders.update(folders)
            stem = posixpath.splitext(name)[0]
            # A spreadsheet drops the zeros of 007, and Label Studio the spaces and brackets of a name.
            unpadded = (stem.lstrip("0") or "0") if stem.isdecimal() else stem
            for key in {name, stem, unpadded, re.sub(r"[^\w.-]", "", name.replace(" ", "_"))}:
                self._by_name[key].append(path)

    def matches(self, path: str, split: str) -> list[str]:
        """Return the files that suit the path best."""
        from_address = unquote(path.partition("?d=")[2] or path.partition("?")[0])
        for spelling in (path, from_address):
            *folders, name = _comparable(spelling).split("/")
            if files := self._by_name.get(name) or self._by_name.get(UPLOAD_MARK.sub("", name)):
                break
        else:
            return []
        is_from_elsewhere = path.startswith("/") or ":" in path
        if folders and folders[-1] not in self._folders and not is_from_elsewhere:
            files = [file for file in files if "/" not in file]  # images/1.png must not become masks/1.png
        for depth, folder in enumerate(reversed(folders), 2):  # as far as the table's folders exist here
            if folder not in self._folders or (depth > 2 and len(files) == 1):
                break
            files = [file for file in files if _comparable(file).split("/")[-depth : 1 - depth] == [folder]]
        if not split:
            return files
        splits = {file: split_of_path(posixpath.dirname(file)) for file in files}
        of_split = [file for file in files if splits[file] == split]
        # Validation rows may be drawn from the training folder, but test images are another set.
        return of_split or [file for file in files if splits[file] != "test"]


def _comparable(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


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
    found = located(distinct + dataset.pool, table, dataset.root, start)
    items = found[: len(distinct)]
    dataset.pool = found[len(distinct) :]
    dataset.items = _one_row_an_image(items) if dataset.task == MULTILABEL else items
    return dataset


def labelled_rows(table: Path, root: Path, config: SourceConfig, read: Reader) -> Dataset:
    """Turn a table's records into items, with their paths as written."""
    task = TASKS[config.task]
    columns = Columns.of(config)
    if table.name == "_classes.csv" and not columns.label:  # Roboflow's, where `target` would be a class
        columns = replace(columns, label=NO_COLUMN)
    try:
        records = list(_checked_records(table, root, read(columns), task))
    except MissingColumnError as error:
        if error.role != "label" or config.label_column or len(error.unused) < 2 or not task.has_classes:
            raise
        # The other columns may each mark one class.
        try:
            marked = read(replace(columns, marks=error.unused))
            records = list(_checked_records(table, root, marked, MULTILABEL))
        except MpcacheError:
            records = []
        if not LabelCells(table, [], [], [record.labels for record in records]).are_marks():
            raise
    labels = parse_labels(table, records, config)
    dataset = Dataset(root, [], task=task, layout=f"the table {table.name}")
    if records and not task.has_classes:
        dataset.quantities = records[0].label_columns
    line_without_split = None
    for record, label in zip(records, labels, strict=True):
        split_name = without_invisible(record.split).lower()
        item = Item(normal_path(record.path), "", SPLIT_NAMES.get(split_name, ""), appearance(record.group))
        if label is None:
            dataset.skipped.append(Unlabelled(record.path, f"no label on line {record.line}"))
            dataset.pool.append(item.without_label())
            continue
        if not split_name:
            line_without_split = line_without_split or record.line
        elif split_name not in SPLIT_NAMES:
            raise MpcacheError(
                f"{table}, line {record.line}: unknown split {record.split!r}. Use train, val or test, or "
                "ignore the column with --split-column none."
            )
        dataset.items.append(item._replace(label=sys.intern(str(label))))
    if line_without_split and any(item.split for item in dataset.items):
        raise MpcacheError(
            f"{table}, line {line_without_split}: the split is empty, though other rows have one. "
            "Fill it in with train, val or test."
        )
    return dataset


def _any_in(root: Path, items: list[Item]) -> bool:
    return any(not os.path.isabs(item.path) and exists(root / item.path) for item in items)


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
    return [item._replace(label=MULTILABEL.make_label(found)) for item, found in names.items()]
