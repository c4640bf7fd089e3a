"""Tables of plain text: cells between separators below a header, or a list of paths and labels."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from mpcache.data.dataset import SPLIT_NAMES
from mpcache.data.formats import has_image_suffix
from mpcache.data.spelling import without_invisible
from mpcache.data.tables import spreadsheets
from mpcache.data.tables.columns import (
    UNNAMED_LABEL,
    USUAL_NAMES,
    Columns,
    NoLabelTableError,
    Record,
    Row,
    Table,
    TextColumns,
)
from mpcache.errors import MpcacheError

SEPARATORS = ",;\t|"
TOTALS = re.compile(
    r"(\S+ )?((sub)?totals?|totaal|totale|sum|summe|somme|gesamt\w*|average|mean|count|合计|合計|总计|итого)"
    r"([\s:=(,;|].*)?",
    re.IGNORECASE,
)


class _ListTable(Table):
    """Lines of a path and a label, with no header for the user's column names to refer to."""

    def records(self, columns: Columns) -> Iterator[Record]:
        return super().records(Columns())


def delimited_table(
    path: Path, head: list[str], lines: Iterator[str], columns: Columns | TextColumns
) -> Table:
    """Look for the header in the `head` of a file. The rest of its `lines` are read with the rows."""
    suffix = path.suffix.lower()
    is_text = isinstance(columns, TextColumns)
    first_data = next((n for n, line in enumerate(head) if not is_text and _names_image(line)), len(head))
    # A header of one column suits any separator, and then the first is taken.
    separators = "\t" + SEPARATORS if suffix == ".tsv" else SEPARATORS
    if found := _find_header(head[:first_data], separators, columns):
        index, separator = found
        header = [without_invisible(cell).strip('"') for cell in _line_cells(head[index], separator, is_text)]
        cells = _separated_cells(path, chain(head[index:], lines), index, separator, is_text)
        return Table(path, header, _named_rows(path, cells, header, separator), separator)

    first_line = next(filter(None, map(str.strip, head)), "")
    beginning = f"it starts with {first_line[:80]!r}" if first_line else "it is empty"
    if isinstance(columns, TextColumns):
        raise NoLabelTableError(
            f"{path} has no header that names the text column: {beginning}. See --text-column."
        )
    number = int(columns.label) if columns.label and columns.label.isdecimal() else None
    may_be_list = first_data < len(head) and columns.named == Columns(label=columns.label if number else None)
    has_title = any(line.strip() for line in head[:first_data])
    if may_be_list and not (has_title and suffix in (".csv", ".tsv", *spreadsheets.SUFFIXES)):
        rows = _list_rows(path, chain(head[first_data:], lines), first_data, number)
        return _ListTable(path, ["path", UNNAMED_LABEL], rows)
    raise NoLabelTableError(
        f"{path}: found no header that names a path and a label column ({beginning}). "
        "Add the header path,label or name the columns with --path-column and --label-column."
    )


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
    # `strict` refuses a space after a closing quote. Among images, an open quote shows by what it swallows.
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
