"""The text of a label file as numbered records: CSV, TSV, JSON Lines or `path label` lines."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from mpcache.data.columns import USUAL_NAMES, Columns
from mpcache.data.dataset import SPLIT_NAMES
from mpcache.data.formats import has_image_suffix
from mpcache.data.spelling import shortest_number, without_invisible
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log

MAX_TABLE_BYTES = 4_000_000_000
MAX_LINE_LENGTH = 1_000_000
HEADER_SEARCH_LINES = 100
SEPARATORS = ",;\t|"

TOTALS = re.compile(
    r"(\S+ )?((sub)?totals?|totaal|totale|sum|summe|somme|gesamt\w*|average|mean|count|合计|合計|总计|итого)"
    r"([\s:=(,;|].*)?",
    re.IGNORECASE,
)
UNNAMED_LABEL = "label"  # the column of a list, which has no header

Cell = str | list[str]  # only JSON has lists


class JsonNumber(str):
    """A JSON number in its original spelling. Unlike in text cells, its decimal mark is unambiguous."""


class Record(NamedTuple):
    line: int
    label_columns: list[str]
    labels: tuple[Cell, ...]
    path: str
    split: str = ""
    group: str = ""
    first_cell: str = ""  # the first non-empty cell, which is the caption in a row of totals
    separator: str = ""  # between the cells, if the table has a header


def read_records(table: Path, columns: Columns) -> Iterator[Record]:
    """Yield a record for each non-empty row. Cells stay text."""
    if table.stat().st_size > MAX_TABLE_BYTES:
        raise MpcacheError(f"{table} is larger than 4 GB, the limit for a label table. Drop unused columns.")
    try:
        with table.open(encoding="utf-8-sig") as file:
            lines = _bounded_lines(table, file.readline)
            head = list(islice(lines, HEADER_SEARCH_LINES))
            yield from _choose_reader(table, head, chain(head, lines), columns)
    except UnicodeDecodeError:
        raise MpcacheError(
            f"{table} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
        ) from None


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
        return _json_records(table, lines, columns)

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
    if first_data < len(head) and columns == Columns():
        above = [line for line in head[:first_data] if line.strip()]
        if not above or table.suffix.lower() not in (".csv", ".tsv"):
            return _list_records(table, islice(lines, first_data, None), first_data)
    raise MpcacheError(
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
        used = [f"{name} as {role}" for role, name in others.items()]
        used.insert(1, f"{some_of(labels)} as label")
        unused = [name for name in header if name and name not in (*others.values(), *labels)]
        log.info("Columns: %s.%s", ", ".join(used), f" Not used: {some_of(unused)}." if unused else "")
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


def _json_records(table: Path, lines: Iterator[str], columns: Columns) -> Iterator[Record]:
    layouts: dict[tuple[str, ...], tuple[dict[str, str], list[str]]] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line, parse_int=JsonNumber, parse_float=JsonNumber)
        except (json.JSONDecodeError, RecursionError):
            entry = None
        if not isinstance(entry, dict):
            raise MpcacheError(f"{table}, line {number}: JSON Lines needs one whole object on each line.")
        keys = tuple(entry)
        if keys not in layouts:
            layouts[keys] = columns.locate(Path(f"{table}, line {number}"), list(keys))
        (others, labels), where = layouts[keys], f"{table}, line {number}"
        named = {role: _json_text(entry[key], f"{where}: {key}") for role, key in others.items()}
        if isinstance(named.get("group"), JsonNumber):
            named["group"] = shortest_number(named["group"])
        cells = tuple(_json_cell(entry[key], f"{where}: {key}") for key in labels)
        yield Record(number, labels, cells, first_cell=named["path"], **named)


def _json_cell(value: object, name: str) -> Cell:
    return (
        [_json_text(inner, name) for inner in value] if isinstance(value, list) else _json_text(value, name)
    )


def _json_text(value: object, name: str) -> str:
    if isinstance(value, list | dict):
        raise MpcacheError(f"{name} must be one value, not a list or object.")
    if isinstance(value, float):  # every finite number has become a JsonNumber
        if math.isinf(value):
            raise MpcacheError(f"{name} is infinite. Correct or remove the line.")
        return ""  # NaN is how data frames write a missing value
    if isinstance(value, JsonNumber):
        return value
    return json.dumps(value) if isinstance(value, bool) else str(value or "").strip()


def _list_records(table: Path, lines: Iterator[str], offset: int) -> Iterator[Record]:
    """Read `path label` lines. Both may contain spaces, so the path ends at its image suffix."""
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
        if len(cells) < 2 or any(cells[2:]) or _looks_like_two_cells(cells[1]):
            raise MpcacheError(
                f"{table}, line {number}: expected a path and a label, found {text[:80]!r}. "
                "A table with more columns, or a label like this, needs a header such as path,label,split."
            )
        yield Record(number, [UNNAMED_LABEL], (without_invisible(cells[1]),), cells[0], first_cell=cells[0])


def _looks_like_two_cells(label: str) -> bool:
    words = label.lower().split()
    return len(words) > 1 and (words[-1] in SPLIT_NAMES or all(re.fullmatch(r"[\d.]+", w) for w in words))
