"""The sheets of an Excel or OpenDocument file, as the lines of CSV files."""

import csv
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from mpcache.data.containers import read_bytes
from mpcache.errors import MpcacheError, import_extra

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_EMPTY_CELLS = 10_000_000  # the library holds every cell up to the last filled one, at 32 bytes each
OPEN_DOCUMENT = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def sheets_as_csv(table: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each visible sheet."""
    calamine = import_extra("python_calamine", "excel", f"{table} is an Excel or OpenDocument file, which")
    content = io.BytesIO(read_bytes(table))
    try:
        _refuse_stray_cells(table, content)
        content.seek(0)
        book = calamine.load_workbook(content)
        can_merge = table.suffix.lower() != ".ods"
        for sheet in book.sheets_metadata:
            is_visible = sheet.visible == calamine.SheetVisibleEnum.Visible
            if is_visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet:
                cells = book.get_sheet_by_name(sheet.name, load_merged_cells=can_merge)
                text = io.StringIO()
                csv.writer(text, lineterminator="\n").writerows(_rows(cells))
                yield sheet.name, text.getvalue()
    except (calamine.CalamineError, ElementTree.ParseError, zipfile.BadZipFile) as error:
        raise MpcacheError(f"{table} cannot be read as an Excel file: {error}. Save it again.") from None


def _rows(sheet: Any) -> Iterator[list[object]]:
    """Every number is a float to Excel. A cell that is merged down a column holds for each of its rows."""
    if sheet.start is None:
        return
    margin = [""] * sheet.start[1]  # the library leaves out the empty columns on the left
    merged: dict[int, list[int]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for number in range(top + 1, min(bottom, sheet.end[0]) + 1):
            merged.setdefault(number, []).append(left)
    above: list[object] = []
    for number, cells in enumerate(sheet.iter_rows()):
        row = margin + cells
        for column in merged.get(number, ()):
            row[column : column + 1] = above[column : column + 1]
        above = row
        is_empty = row.count("") == len(row)
        yield [] if is_empty else [_without_decimals(value) for value in row]


def _without_decimals(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _refuse_stray_cells(table: Path, content: IO[bytes]) -> None:
    if not zipfile.is_zipfile(content):  # the old .xls format has too few cells to matter
        return
    with zipfile.ZipFile(content) as archive:
        for name in archive.namelist():
            if name == "content.xml":
                cells = _open_document_cells(archive.open(name))
            elif name.startswith("xl/worksheets/") and name.endswith(".xml"):
                cells = _excel_cells(archive.open(name))
            else:
                continue
            rows = columns = 0
            for filled, (row, column) in enumerate(cells):
                rows = max(rows, row)
                columns = max(columns, column)
                if rows * columns - filled > MAX_EMPTY_CELLS:
                    raise MpcacheError(
                        f"{table} has a stray cell in row {row:,}, column {column:,}, with over "
                        f"{MAX_EMPTY_CELLS:,} empty cells before it. Delete it, or save the sheet as CSV."
                    )


def _excel_cells(sheet: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the row and the column of each filled cell, from references such as AB12."""
    for _, element in ElementTree.iterparse(sheet):
        if not element.tag.endswith("}row"):
            continue
        for reference in (cell.get("r", "") for cell in element if len(cell)):
            letters = reference.rstrip("0123456789")
            column = 0
            for letter in letters:
                column = 26 * column + ord(letter) - ord("A") + 1
            yield int(reference.removeprefix(letters) or 0), column
        element.clear()


def _open_document_cells(content: IO[bytes]) -> Iterator[tuple[int, int]]:
    """The same for OpenDocument, which writes a run of equal rows or cells once, with their count."""
    row = 0
    for _, element in ElementTree.iterparse(content):
        if element.tag == f"{OPEN_DOCUMENT}table":
            row = 0
        elif element.tag == f"{OPEN_DOCUMENT}table-row":
            row += int(element.get(f"{OPEN_DOCUMENT}number-rows-repeated", 1))
            column = 0
            for cell in element:
                column += int(cell.get(f"{OPEN_DOCUMENT}number-columns-repeated", 1))
                if len(cell):
                    yield row, column
            element.clear()
