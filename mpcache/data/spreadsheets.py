"""The sheets of an Excel or OpenDocument file, as the lines of CSV files."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpcache.data.containers import read_bytes
from mpcache.errors import MpcacheError, import_extra

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def sheets_as_csv(table: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each visible sheet."""
    calamine = import_extra("python_calamine", "excel", f"{table} is an Excel or OpenDocument file, which")
    try:
        book = calamine.load_workbook(io.BytesIO(read_bytes(table)))
        for sheet in book.sheets_metadata:
            if (
                sheet.visible == calamine.SheetVisibleEnum.Visible
                and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            ):
                text = io.StringIO()
                csv.writer(text, lineterminator="\n").writerows(_rows(book.get_sheet_by_name(sheet.name)))
                yield sheet.name, text.getvalue()
    except calamine.CalamineError as error:
        raise MpcacheError(f"{table} cannot be read as an Excel file: {error}. Save it again.") from None


def _rows(sheet: Any) -> list[list[object]]:
    """Every number is a float to Excel. A cell that is merged down a column holds for each of its rows."""
    rows = [
        [int(value) if isinstance(value, float) and value.is_integer() else value for value in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows
