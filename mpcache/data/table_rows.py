"""A label file as numbered records: CSV, TSV, `path label` lines, JSON or a spreadsheet."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from mpcache.data import containers, spreadsheets
from mpcache.data.columns import USUAL_NAMES, Columns, NoLabelTableError
from mpcache.data.dataset import SPLIT_NAMES
from mpcache.data.formats import has_image_suffix
from mpcache.data.json_tables import json_lines_records, json_records, parsed
from mpcache.data.records import UNNAMED_LABEL, Record, announce_columns
from mpcache.data.spelling import without_invisible
from mpcache.data.split_names import split_mentioned
from mpcache.errors import MpcacheError, some_of

MAX_TABLE_BYTES = 4_000_000_000
MAX_LINE_LENGTH = 1_000_000
HEADER_SEARCH_LINES = 100
SEPARATORS = ",;\t|"

TOTALS = re.compile(
    r"(\S+ )?((sub)?totals?|totaal|totale|sum|summe|somme|gesamt\w*|average|mean|count|合计|合計|总计|итого)"
    r"([\s:=(,;|].*)?",
    re.IGNORECASE,
)


def read_records(table: Path, columns: Columns) -> Iterator[Record]:
    """Yield a record for each non-empty row. Cells stay text."""
    is_member = containers.is_member(table)
    if not is_member and table.stat().st_size > MAX_TABLE_BYTES:
        raise MpcacheError(f"{table} is larger than 4 GB, the limit for a label table. Drop unused columns.")
    if table.suffix.lower() in spreadsheets.SUFFIXES:
        yield from _workbook_records(table, columns)
        return
    try:
        stream = io.BytesIO(containers.read_bytes(table)) if is_member else table.open("rb")
        with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
            yield from _text_records(table, file, columns)
    except UnicodeDecodeError:
        raise MpcacheError(
            f"{table} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
        ) from None


def _text_records(table: Path, file: IO[str], columns: Columns) -> Iterator[Record]:
    start = file.read(100).lstrip()
    file.seek(0)
    if table.suffix.lower() == ".json" or re.match(r"\[\s*[{\[]", start):
        if (content := parsed(file.read())) is not None or not start.startswith("{"):
            return json_records(table, content, columns)
        file.seek(0)
    lines = _bounded_lines(table, file.readline)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    return _choose_reader(table, head, chain(head, lines), columns)


def _workbook_records(table: Path, columns: Columns) -> Iterator[Record]:
    """Read the one sheet that has labels, or several that are named after splits."""
    sheets, faults = {}, []
    for name, text in spreadsheets.sheets_as_csv(table):
        try:
            sheets[name] = list(_text_records(table, io.StringIO(text), columns))
        except NoLabelTableError as error:
            faults.append((len(text), error))
    if not sheets:
        raise max(faults, key=lambda fault: fault[0], default=(0, NoLabelTableError(f"{table} is empty.")))[1]
    if len(sheets) == 1:
        return iter(*sheets.values())
    if not all(map(split_mentioned, sheets)):
        raise MpcacheError(
            f"{table} has labels in several sheets: {some_of(sheets)}. Keep one, or name them "
            "train, val and test."
        )
    return (
        r._replace(split=r.split or split_mentioned(name)) for name, found in sheets.items() for r in found
    )


def _bounded_lines(table: Path, readline: Callable[[int], str]) -> Iterator[str]:
    while line := readline(MAX_LINE_LENGTH + 1):
        if len(line) > MAX_LINE_LENGTH:
            raise MpcacheError(f"{table} has a line of over {MAX_LINE_LENGTH:,} characters, the limit.")
        yield line


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return []


def _choose_reader(table: Path, head: list[str], lines: Iterator[str], columns: Columns) -> Iterator[Record]:
    filled = [line.strip() for line in head if line.strip()]
    if table.suffix.lower() in (".jsonl", ".ndjson") or (filled and filled[0].startswith("{")):
        return json_lines_records(table, lines, columns)

    # The header is the line that names the most known columns. This skips titles and finds the separator.
    def roles_named(candidate: tuple[int, str]) -> int:
        cells = _cells(head[candidate[0]], candidate[1])
        if len(cells) < 2 or any(has_image_suffix(cell) for cell in cells):
            return 0
        return sum(bool(columns.matching(role, cells)) for role in USUAL_NAMES)

    first_data = next((n for n, line in enumerate(head) if _names_image(line)), len(head))
    candidates = [(n, separator) for n in range(first_data) for separator in SEPARATORS + " "]
    best = max(candidates, key=roles_named, default=None)
    # Under the header `path label`, spaces may also lie inside paths and labels: that is a list.
    if best and roles_named(best) and (best[1] != " " or _has_more_columns(head[best[0]], columns)):
        return _separated_records(table, islice(lines, best[0], None), best[0], best[1], columns)
    number = int(columns.label) if columns.label and columns.label.isdecimal() else None
    if first_data < len(head) and columns == Columns(label=columns.label if number else None):
        above = [line for line in head[:first_data] if line.strip()]
        if not above or table.suffix.lower() not in (".csv", ".tsv", *spreadsheets.SUFFIXES):
            return _list_records(table, islice(lines, first_data, None), first_data, number)
    raise NoLabelTableError(
        f"{table}: found no header that names a path and a label column"
        f"{f' (it starts with {filled[0][:80]!r})' if filled else ' (it is empty)'}. "
        "Add the header path,label or name the columns with --path-column and --label-column."
    )


def _has_more_columns(line: str, columns: Columns) -> bool:
    words = line.split()
    named = [role for role in USUAL_NAMES if columns.matching(role, words)]
    return named[:2] == ["path", "label"] and (len(words) > 2 or not columns.matching("path", words[:1]))


def _names_image(line: str) -> bool:
    return any(has_image_suffix(word) for word in re.split(r"[\s,;|\"]+", line))


def _separated_records(
    table: Path, lines: Iterator[str], offset: int, separator: str, columns: Columns
) -> Iterator[Record]:
    # Unlike skipinitialspace, `strict` would refuse a space after a closing quote; open quotes are caught
    # by the line breaks that they put into a cell.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        header = [without_invisible(cell) for cell in next(reader)]
        others, labels = columns.locate(table, header)
        positions = {role: header.index(name) for role, name in others.items()}
        label_positions = [header.index(name) for name in labels]
        if not columns.marks:  # those are only a guess so far
            announce_columns(header, others, labels)
        width = max(position for position, name in enumerate(header) if name) + 1
        previous = reader.line_num
        for row in reader:
            number, previous = offset + previous + 1, reader.line_num
            cells = [without_invisible(cell) for cell in row]
            if not any(cells) or cells == header:
                continue
            if any(cells[width:]):
                raise MpcacheError(
                    f"{table}, line {number}: more cells than the header has. "
                    f"Put quotes around any value that contains {separator!r}."
                )
            if any(_names_image(cell.partition("\n")[2]) for cell in cells if "\n" in cell):
                raise MpcacheError(f"{table}, line {number}: a quote is opened and not closed.")
            cells += [""] * (width - len(cells))
            named = {role: cells[position] for role, position in positions.items()}
            if positions["path"] < len(row):  # a file's name may really hold an invisible character
                named["path"] = row[positions["path"]].strip()
            yield Record(
                number,
                labels,
                tuple(cells[position] for position in label_positions),
                first_cell=next(filter(None, cells)),
                separator=separator,
                **named,
            )
    except csv.Error as error:
        raise MpcacheError(f"{table}, line {offset + reader.line_num}: {error}. Is a quote open?") from None


def _list_records(table: Path, lines: Iterator[str], offset: int, column: int | None) -> Iterator[Record]:
    """Read `path label` lines. Both may contain spaces, so the path ends at its image suffix.

    A list with more columns needs the number of the label's `column`.
    """
    for number, line in enumerate(lines, offset + 1):
        text = line.strip()
        if not text.strip(SEPARATORS) or (text.startswith("#") and not _names_image(text)):
            continue
        gap = next((g for g in re.finditer(r'"?[\s,;|]+', text) if has_image_suffix(text[: g.start()])), None)
        if gap is None:
            cells = [text, ""] if has_image_suffix(text) else text.rsplit(maxsplit=1)
            if len(cells) < 2 and TOTALS.fullmatch(text):
                cells = [text, ""]
        elif separator := next((mark for mark in SEPARATORS if mark in gap.group()), None):
            cells = _cells(text, separator)
        else:
            cells = [text[: gap.start()].strip('"'), text[gap.end() :].strip('"')]
        if column:
            cells = (
                [cells[0], *cells[1].split()]
                if len(cells) == 2 and _looks_like_two_cells(cells[1])
                else cells
            )
            cells = [cells[0], *cells[1:][column - 2 : column - 1]]
        if len(cells) < 2 or any(cells[2:]) or _looks_like_two_cells(cells[1]):
            raise MpcacheError(
                f"{table}, line {number}: expected a path and a label, found {text[:80]!r}. "
                "A table with more columns, or a label like this, needs a header such as path,label,split, "
                "or the number of the label's column, such as --label-column 2."
            )
        yield Record(number, [UNNAMED_LABEL], (without_invisible(cells[1]),), cells[0], first_cell=cells[0])


def _looks_like_two_cells(label: str) -> bool:
    words = label.lower().split()
    return len(words) > 1 and (words[-1] in SPLIT_NAMES or all(re.fullmatch(r"[\d.]+", w) for w in words))
