"""The one reader of table files, for images and texts: CSV, TSV, lists, JSON, Parquet and spreadsheets."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, cast

from mpcache.data import containers
from mpcache.data.containers.parquet import Parquet
from mpcache.data.dataset import SPLIT_NAMES
from mpcache.data.formats import has_image_suffix
from mpcache.data.listing import split_mentioned
from mpcache.data.spelling import without_invisible
from mpcache.data.tables import annotations, spreadsheets
from mpcache.data.tables.annotations import coco_rows, is_coco
from mpcache.data.tables.columns import (
    UNNAMED_LABEL,
    USUAL_NAMES,
    Columns,
    JsonNumber,
    NoLabelTableError,
    Record,
    Row,
    Table,
    TextColumns,
)
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import log
from mpcache.specs import Json

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", *spreadsheets.SUFFIXES)
MAX_TABLE_BYTES = 4_000_000_000
MAX_LINE_LENGTH = 1_000_000
HEADER_SEARCH_LINES = 100
SEPARATORS = ",;\t|"
TOTALS = re.compile(
    r"(\S+ )?((sub)?totals?|totaal|totale|sum|summe|somme|gesamt\w*|average|mean|count|合计|合計|总计|итого)"
    r"([\s:=(,;|].*)?",
    re.IGNORECASE,
)


class RepeatedNameError(MpcacheError):
    def __init__(self, where: object, name: str) -> None:
        super().__init__(where, name)
        self.where = where
        self.name = name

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


def json_lines_table(table: Path, lines: Iterable[str]) -> Table:
    def entries() -> Iterator[tuple[int, Json]]:
        for number, line in enumerate(lines, 1):
            entry = parsed(line, f"{table}, line {number}")
            if isinstance(entry, dict):
                yield number, entry
            elif line.strip():
                raise MpcacheError(f"{table}, line {number}: JSON Lines needs one whole object on each line.")

    return Table(table, None, entries())


def json_table(table: Path, content: Any) -> Table:
    """Read a whole file's value. An entry's place in the array stands for its line."""
    if content is None:
        raise MpcacheError(f"{table} is not valid JSON. Look for comments, stray commas or a missing end.")
    if is_coco(content):
        content = coco_rows(table, content)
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
        content = [task["data"] | _label_studio_answers(table, task) for task in content]
    header = list(dict.fromkeys(key for entry in content for key in entry))
    return Table(table, header, enumerate(content, 1))


def _are_all(kind: type, values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _label_studio_answers(table: Path, task: Json) -> Json:
    """Return a task's answer to each question. Those marked as ground truth outrank the others."""
    kept = [one for one in task["annotations"] if not one.get("was_cancelled") and one.get("result")]
    answers = []
    for annotation in [one for one in kept if one.get("ground_truth")] or kept:
        try:
            values = {part["from_name"]: part["value"] for part in annotation["result"] if "value" in part}
            answers.append({name: _answer(value) for name, value in values.items()})
        except (AttributeError, KeyError, TypeError):
            raise MpcacheError(f"{table}: task {task.get('id')} is not as Label Studio exports it.") from None
    agreed = {}
    for name in dict.fromkeys(name for answer in answers for name in answer):
        first, *others = (answer[name] for answer in answers if name in answer)
        agreed[name] = first if all(other == first for other in others) else None
        if agreed[name] is None:
            log.warning("%s: the annotators of task %s disagree on %s.", table, task.get("id"), name)
    return agreed


def _answer(value: Json) -> Any:
    if value.keys() == {"choices"}:
        return {"choices": sorted(value["choices"])}
    return value.get("number", value.get("rating", value))


class ParquetTable(Table):
    """A cell that holds an image gives the image's path: `prefix`, its column and its row."""

    def __init__(self, path: Path, prefix: str = "") -> None:
        self._file = cast(Parquet, containers.open_container(path))
        self._prefix = prefix
        super().__init__(path, self._file.columns, ())

    def rows(self, wanted: Collection[str] | None = None) -> Iterator[Row]:
        with containers.container_faults(self.path):
            for index, entry in enumerate(self._file.rows(wanted or self._file.columns)):
                yield (
                    index + 1,
                    entry | {name: f"{self._prefix}{name}/{index}" for name in self._file.image_columns},
                )

    def records(self, columns: Columns) -> Iterator[Record]:
        file = self._file
        if file.image_columns and not columns.path:
            columns = replace(columns, path=image_column(self.path, file.image_columns))
        has_label = columns.label or columns.marks or columns.matching("label", file.columns)
        if len(file.class_names) == 1 and not has_label:
            columns = replace(columns, label=next(iter(file.class_names)))
        return super().records(columns)


class _ListTable(Table):
    """Lines of a path and a label, with no header for the user's column names to refer to."""

    def records(self, columns: Columns) -> Iterator[Record]:
        return super().records(Columns())


@contextmanager
def open_tables(path: Path, columns: Columns | TextColumns) -> Iterator[list[Table]]:
    """Open a file's table, or each sheet that has one. `columns` helps to find a header below any title."""
    is_member = containers.is_member(path)
    if not is_member and path.stat().st_size > MAX_TABLE_BYTES:
        raise MpcacheError(f"{path} is larger than 4 GB, the limit for a table. Drop unused columns.")
    if path.suffix.lower() == ".parquet":
        yield [ParquetTable(path)]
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
            f"{path} has labels in several sheets: {shortlist(sheets)}. Keep one, or name them "
            f"train, val and test."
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
            return json_table(path, content)
        file.seek(0)
    lines = _bounded_lines(path, file)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    first_line = next(filter(None, map(str.strip, head)), "")
    if suffix in (".jsonl", ".ndjson") or first_line.startswith("{"):
        return json_lines_table(path, chain(head, lines))

    is_text = isinstance(columns, TextColumns)
    first_data = next((n for n, line in enumerate(head) if not is_text and _names_image(line)), len(head))
    # A header of one column suits any separator, and then the first is taken.
    separators = "\t" + SEPARATORS if suffix == ".tsv" else SEPARATORS
    if found := _find_header(head[:first_data], separators, columns):
        index, separator = found
        header = [without_invisible(cell).strip('"') for cell in _line_cells(head[index], separator, is_text)]
        cells = _separated_cells(path, chain(head[index:], lines), index, separator, is_text)
        return Table(path, header, _named_rows(path, cells, header, separator), separator)

    beginning = f"it starts with {first_line[:80]!r}" if first_line else "it is empty"
    if isinstance(columns, TextColumns):
        raise NoLabelTableError(
            f"{path} has no header that names the text column: {beginning}. See --text-column."
        )
    number = int(columns.label) if columns.label and columns.label.isdecimal() else None
    may_be_list = first_data < len(head) and columns == Columns(label=columns.label if number else None)
    has_title = any(line.strip() for line in head[:first_data])
    if may_be_list and not (has_title and suffix in (".csv", ".tsv", *spreadsheets.SUFFIXES)):
        rows = _list_rows(path, chain(head[first_data:], lines), first_data, number)
        return _ListTable(path, ["path", UNNAMED_LABEL], rows)
    raise NoLabelTableError(
        f"{path}: found no header that names a path and a label column ({beginning}). "
        "Add the header path,label or name the columns with --path-column and --label-column."
    )


def _bounded_lines(path: Path, file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise MpcacheError(f"{path} has a line of over {MAX_LINE_LENGTH:,} characters, the limit.")
        yield line


def _find_header(head: list[str], separators: str, columns: Columns | TextColumns) -> tuple[int, str] | None:
    """Return the index and the separator of the line that names the most known columns. This skips titles."""
    is_text = isinstance(columns, TextColumns)
    scores = {
        (index, separator): columns.header_score(_line_cells(line, separator, is_text))
        for index, line in enumerate(head)
        for separator in (separators if is_text else separators + " ")
    }
    if not any(scores.values()):
        return None
    index, separator = max(scores, key=scores.__getitem__)
    # Under the header `path label`, spaces may also lie inside paths and labels: that is a list.
    if separator == " " and isinstance(columns, Columns) and not _has_more_columns(head[index], columns):
        return None
    return index, separator


def _line_cells(line: str, separator: str, strict: bool = False) -> list[str]:
    """With `strict`, quotes that do not enclose a whole cell are part of its text."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=strict))
    except csv.Error:
        return line.split(separator)


def _has_more_columns(line: str, columns: Columns) -> bool:
    words = line.split()
    named = [role for role in USUAL_NAMES if columns.matching(role, words)]
    return named[:2] == ["path", "label"] and (len(words) > 2 or not columns.matching("path", words[:1]))


def _names_image(line: str) -> bool:
    return any(has_image_suffix(word) for word in re.split(r"[\s,;|\"]+", line))


def _separated_cells(
    path: Path, lines: Iterator[str], offset: int, separator: str, is_text: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and its cells."""
    if is_text and separator == "\t":
        # Many TSV files quote nothing. There, a text that starts with a quote must not swallow the next rows.
        every = list(lines)
        if len({line.count("\t") for line in every if line.strip()}) == 1:
            yield from enumerate((_line_cells(line, "\t", strict=True) for line in every), offset + 1)
            return
        lines = iter(every)
    # `strict` would refuse a space after a closing quote. Among images, an open quote shows by what it
    # swallows.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_text)
    number = offset + 1
    try:
        for cells in reader:
            if not is_text and any(_names_image(cell.partition("\n")[2]) for cell in cells if "\n" in cell):
                raise MpcacheError(f"{path}, line {number}: a quote is opened and not closed.")
            yield number, cells
            number = offset + reader.line_num + 1
    except csv.Error as error:
        raise MpcacheError(
            f"{path}, line {number}: {error}. Is a quote open, or not doubled inside a cell?"
        ) from None


def _named_rows(
    path: Path, rows: Iterator[tuple[int, list[str]]], header: list[str], separator: str
) -> Iterator[Row]:
    width = max(position for position, name in enumerate(header) if name) + 1
    for number, cells in islice(rows, 1, None):
        visible = list(map(without_invisible, cells))
        if any(visible[width:]):
            raise MpcacheError(
                f"{path}, line {number}: more cells than the header has. "
                f"Put quotes around any value that contains {separator!r}."
            )
        if any(visible) and visible[:width] != header[:width]:
            yield number, dict(zip(header[:width], cells + [""] * width, strict=False))


def _list_rows(path: Path, lines: Iterator[str], offset: int, column: int | None) -> Iterator[Row]:
    """Read `path label` lines. A list with more columns needs the number of the label's `column`."""
    for number, line in enumerate(lines, offset + 1):
        text = line.strip()
        if not text.strip(SEPARATORS) or (text.startswith("#") and not _names_image(text)):
            continue
        cells = _list_cells(text)
        if column:
            if len(cells) == 2 and _looks_like_two_cells(cells[1]):
                cells = [cells[0], *cells[1].split()]
            cells = [cells[0], *cells[1:][column - 2 : column - 1]]
        if len(cells) < 2 or any(cells[2:]) or _looks_like_two_cells(cells[1]):
            raise MpcacheError(
                f"{path}, line {number}: expected a path and a label, found {text[:80]!r}. "
                "A table with more columns, or a label like this, needs a header such as path,label,split, "
                "or the number of the label's column, such as --label-column 2."
            )
        yield number, {"path": cells[0], UNNAMED_LABEL: cells[1]}


def _list_cells(text: str) -> list[str]:
    """Both the path and the label may contain spaces, so the path ends at its image suffix."""
    gaps = re.finditer(r'"?[\s,;|]+', text)
    gap = next((gap for gap in gaps if has_image_suffix(text[: gap.start()])), None)
    if gap is None:
        cells = text.rsplit(maxsplit=1)
        lacks_label = has_image_suffix(text) or (len(cells) < 2 and TOTALS.fullmatch(text))
        return [text, ""] if lacks_label else cells
    if separator := next((mark for mark in SEPARATORS if mark in gap.group()), None):
        return [cell.strip() for cell in _line_cells(text, separator)]
    return [text[: gap.start()].strip('"'), text[gap.end() :].strip('"')]


def _looks_like_two_cells(label: str) -> bool:
    words = label.lower().split()
    return len(words) > 1 and (words[-1] in SPLIT_NAMES or all(re.fullmatch(r"[\d.]+", w) for w in words))
