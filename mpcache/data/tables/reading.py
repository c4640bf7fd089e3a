"""The one reader of table files, for images and texts: CSV, TSV, lists, JSON, Parquet and spreadsheets."""

import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from mpcache.data import containers
from mpcache.data.containers.parquet import Parquet
from mpcache.data.formats import has_image_suffix
from mpcache.data.listing import split_mentioned
from mpcache.data.tables import annotations, spreadsheets
from mpcache.data.tables.columns import (
    Columns,
    JsonNumber,
    NoLabelTableError,
    Record,
    Row,
    Table,
    TextColumns,
)
from mpcache.data.tables.delimited import delimited_table
from mpcache.errors import MpcacheError, shortlist
from mpcache.specs import Json

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", *spreadsheets.SUFFIXES)
MAX_TABLE_BYTES = 4_000_000_000
MAX_LINE_LENGTH = 1_000_000
HEADER_SEARCH_LINES = 100


@dataclass(eq=False)
class RepeatedNameError(MpcacheError):
    where: object
    name: str

    def __str__(self) -> str:
        return f"{self.where} gives {self.name} twice, with different values. Keep one."


def parsed(text: str | bytes, where: object) -> Any:
    """Return the value, with numbers in their original spelling, or None if the text is not JSON."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> Json:
        entries = dict(pairs)
        if len(entries) < len(pairs):
            for name, value in pairs:
                if value != entries[name]:
                    raise RepeatedNameError(where, name)
        return entries

    try:
        return json.loads(
            text, parse_int=JsonNumber, parse_float=JsonNumber, object_pairs_hook=without_repeats
        )
    except (ValueError, RecursionError):
        return None


def _json_lines_table(table: Path, lines: Iterable[str]) -> Table:
    def entries() -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            entry = parsed(line, f"{table}, line {number}")
            if isinstance(entry, dict):
                yield number, entry
            elif line.strip():
                raise MpcacheError(f"{table}, line {number}: JSON Lines needs one whole object on each line.")

    return Table(table, None, entries())


def _json_table(table: Path, content: Any) -> Table:
    if content is None:
        raise MpcacheError(f"{table} is not valid JSON. Look for comments, stray commas or a missing end.")
    if annotations.is_coco(content):
        content = annotations.coco_rows(table, content)
    if isinstance(content, dict):
        arrays = [value for value in content.values() if isinstance(value, list)]
        if any(map(has_image_suffix, content)):
            content = list(map(list, content.items()))
        else:  # an array under some name, or a file of JSON Lines with just one line
            content = arrays[0] if len(arrays) == 1 and _are_all(dict, arrays[0]) else [content]
    if _are_all(list, content) and all(len(pair) == 2 for pair in content):
        content = [{"path": path, "label": label} for path, label in content]
    if not _are_all(dict, content):
        raise NoLabelTableError(f"{table} is not a JSON array of objects that each have a path and a label.")
    if all(
        isinstance(task.get("data"), dict) and _are_all(dict, task.get("annotations", 0)) for task in content
    ):
        content = [task["data"] | annotations.label_studio_answers(table, task) for task in content]
    return Table.of(table, content)


def _are_all(kind: type, values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


class ParquetTable(Table):
    """A cell that holds an image gives the image's path: `prefix`, its column and its row."""

    def __init__(self, path: Path, prefix: str) -> None:
        self._file = cast(Parquet, containers.open_container(path))
        self._prefix = prefix
        super().__init__(path, self._file.columns, ())

    def rows(self, wanted: Collection[str] | None = None) -> Iterator[Row]:
        with containers.container_faults(self.path):
            linked = {name: self._file.linked_images(name) for name in self._file.image_columns}
            for index, entry in enumerate(self._file.rows(wanted or self._file.columns)):
                for name, paths in linked.items():
                    entry[name] = (
                        self._beside(paths[index]) if index in paths else f"{self._prefix}{name}/{index}"
                    )
                yield index + 1, entry

    def _beside(self, linked: str) -> str:
        """A linked path counts from the dataset's folder or, if this file is all of it, from its own."""
        return linked if self._prefix else str(self.path.parent.absolute() / linked)

    def records(self, columns: Columns) -> Iterator[Record]:
        file = self._file
        if file.image_columns and not columns.path:
            columns = replace(columns, path=image_column(self.path, file.image_columns))
        has_label = columns.label or columns.marks or columns.matching("label", file.columns)
        if len(file.class_names) == 1 and not has_label:
            columns = replace(columns, label=next(iter(file.class_names)))
        return super().records(columns)


@contextmanager
def open_tables(path: Path, columns: Columns | TextColumns) -> Iterator[list[Table]]:
    """Open a file's table, or each sheet that has one. `columns` helps to find a header below any title."""
    is_member = containers.is_member(path)
    if not is_member and path.stat().st_size > MAX_TABLE_BYTES:
        raise MpcacheError(f"{path} is larger than 4 GB, the limit for a table. Drop unused columns.")
    if path.suffix.lower() == ".parquet":
        yield [ParquetTable(path, f"{path.name}/")]
    elif path.suffix.lower() in spreadsheets.SUFFIXES:
        yield _sheets(path, columns)
    else:
        stream = io.BytesIO(containers.read_bytes(path)) if is_member else path.open("rb")
        try:
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
                yield [_text_table(path, file, columns)]
        except UnicodeDecodeError:
            raise MpcacheError(
                f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
            ) from None


def read_records(path: Path, columns: Columns) -> Iterator[Record]:
    """Yield a record for each non-empty row. Several sheets must be named after their splits."""
    with open_tables(path, columns) as tables:
        if len(tables) == 1:
            yield from tables[0].records(columns)
            return
        sheets = {}
        for table in tables:
            try:
                sheets[table.sheet] = list(table.records(columns))
            except NoLabelTableError:
                if table is tables[-1] and not sheets:
                    raise
    if len(sheets) > 1 and not all(map(split_mentioned, sheets)):
        raise MpcacheError(
            f"{path} has labels in several sheets: {shortlist(sheets)}. "
            "Keep one, or name them train, val and test."
        )
    for name, records in sheets.items():
        split = split_mentioned(name) if len(sheets) > 1 else ""
        yield from (record._replace(split=record.split or split) for record in records)


def image_column(path: Path, names: list[str]) -> str:
    usual = names if len(names) == 1 else Columns().matching("path", names)
    if len(usual) != 1:
        raise MpcacheError(
            f"{path} has several images for each label: {shortlist(names)}. Choose with --path-column."
        )
    return usual[0]


def _sheets(path: Path, columns: Columns | TextColumns) -> list[Table]:
    """The sheets that have a header. If none has, the fault of the largest is the one to report."""
    tables = []
    fault = NoLabelTableError(f"{path} is empty.")
    largest = 0
    for name, text in spreadsheets.sheets_as_csv(path):
        try:
            tables.append(_text_table(path, io.StringIO(text), columns))
            tables[-1].sheet = name
        except NoLabelTableError as error:
            if len(text) > largest:
                fault = error
                largest = len(text)
    if not tables:
        raise fault
    return tables


def _text_table(path: Path, file: IO[str], columns: Columns | TextColumns) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".xml":
        return Table(path, None, enumerate(annotations.cvat_rows(path, file), 1))
    start = file.read(100).lstrip()
    file.seek(0)
    if suffix == ".json" or re.match(r"\[\s*[{\[]", start):
        content = parsed(file.read(), path)
        if content is not None or not start.startswith("{"):
            return _json_table(path, content)
        file.seek(0)
    lines = _bounded_lines(path, file)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    first_line = next(filter(None, map(str.strip, head)), "")
    if suffix in (".jsonl", ".ndjson") or first_line.startswith("{"):
        return _json_lines_table(path, chain(head, lines))
    return delimited_table(path, head, lines, columns)


def _bounded_lines(path: Path, file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise MpcacheError(f"{path} has a line of over {MAX_LINE_LENGTH:,} characters, the limit.")
        yield line
