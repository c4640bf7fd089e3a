"""A table of texts as numbered rows of named values. Unlike in a table of images, cells may span lines."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import cast

from mpcache.data import in_memory, spreadsheets
from mpcache.data.containers import container_faults, open_container
from mpcache.data.containers.parquet import Parquet
from mpcache.data.json_tables import parsed
from mpcache.data.layouts.held_rows import plain_rows
from mpcache.data.spelling import without_invisible
from mpcache.data.table_rows import HEADER_SEARCH_LINES, MAX_TABLE_BYTES, SEPARATORS
from mpcache.errors import MpcacheError
from mpcache.specs import Json

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", *spreadsheets.SUFFIXES)

Rows = Iterator[tuple[int, Json]]
HeaderScore = Callable[[list[str]], int]  # how many of the wanted columns these cells name


def read_rows(table: Path, score: HeaderScore) -> Rows:
    suffix = table.suffix.lower()
    if table == in_memory.ROOT:
        yield from enumerate(plain_rows())
    elif table.stat().st_size > MAX_TABLE_BYTES:
        raise MpcacheError(f"{table} is larger than 4 GB, the limit for a table.")
    elif suffix == ".parquet":
        yield from enumerate(_parquet_rows(table), 1)
    elif suffix in spreadsheets.SUFFIXES:
        sheets = [text for _, text in spreadsheets.sheets_as_csv(table) if _header(text.splitlines(), score)]
        if len(sheets) != 1:
            raise MpcacheError(f"{table} needs exactly one sheet with a text column, and has {len(sheets)}.")
        yield from _separated_rows(table, io.StringIO(sheets[0]), score)
    else:
        try:
            with table.open(encoding="utf-8-sig") as file:
                yield from (
                    _json_rows(table, file) if "json" in suffix else _separated_rows(table, file, score)
                )
        except UnicodeDecodeError:
            raise MpcacheError(
                f"{table} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
            ) from None


def _parquet_rows(table: Path) -> Iterator[Json]:
    file = cast(Parquet, open_container(table))
    with container_faults(table):
        yield from (dict.fromkeys(file.image_columns, b"") | row for row in file.rows(file.columns))


def _json_rows(table: Path, file: io.TextIOBase) -> Rows:
    is_array = file.read(100).lstrip().startswith("[")
    file.seek(0)
    entries = (
        (parsed(file.read()) or [None])
        if is_array
        else (parsed(line) if line.strip() else {} for line in file)
    )
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise MpcacheError(
                f"{table}, line {number}: expected an array of JSON objects, or one on each line."
            )
        if entry:
            yield number, entry


def _header(
    lines: list[str], score: HeaderScore, separators: str = SEPARATORS
) -> tuple[int, str, list[str]] | None:
    """The first line that names wanted columns: its index, its separator and its cells. This skips titles."""
    for index, line in enumerate(lines[:HEADER_SEARCH_LINES]):
        splits = {
            mark: [without_invisible(cell).strip('"') for cell in _line_cells(line, mark)]
            for mark in separators
        }
        best = max(splits, key=lambda mark: score(splits[mark]))
        if score(splits[best]):
            return index, best, splits[best]
    return None


def _line_cells(line: str, separator: str) -> list[str]:
    """Quotes that do not enclose a whole cell are part of its text."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return line.split(separator)


def _separated_rows(table: Path, file: io.TextIOBase, score: HeaderScore) -> Rows:
    head = list(islice(file, HEADER_SEARCH_LINES))
    # A header of one column suits any separator, and then the first is taken.
    if not (found := _header(head, score, "\t" * (table.suffix.lower() == ".tsv") + SEPARATORS)):
        start = next(filter(None, map(str.strip, head)), "")[:80]
        raise MpcacheError(
            f"{table} has no header that names the text column: it starts with {start!r}. See --text-column."
        )
    index, separator, header = found
    width = max(position for position, name in enumerate(header) if name) + 1
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise MpcacheError(f"{table} has two columns named {twice[0]}. Rename one.")
    file.seek(0)
    for number, cells in _cells(table, list(file), index + 1, separator):
        if any(map(str.strip, cells[width:])):
            raise MpcacheError(
                f"{table}, line {number}: more cells than the header has. Put quotes around any text that "
                f"contains {separator!r}."
            )
        if any(plain := list(map(without_invisible, cells))) and plain[:width] != header[:width]:
            yield (
                number,
                {name: cell for name, cell in zip(header, cells + [""] * width, strict=False) if name},
            )


def _cells(table: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and its cells."""
    tabs = lines[start - 1].count("\t")
    if separator == "\t" and all(line.count("\t") == tabs for line in lines[start:] if line.strip()):
        # Many TSV files quote nothing. There, a text that starts with a quote must not swallow the next rows.
        yield from ((number, _line_cells(line, "\t")) for number, line in enumerate(lines[start:], start + 1))
        return
    reader, number = (
        csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True),
        start + 1,
    )
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise MpcacheError(
            f"{table}, line {number}: {error}. Is a quote open, or not doubled inside a text?"
        ) from None
