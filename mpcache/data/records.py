"""A table of named values, wherever it came from, and the records that its rows make for labelling."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mpcache.data.columns import Columns
from mpcache.data.spelling import shortest_number, without_invisible
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log
from mpcache.specs import Json

UNNAMED_LABEL = "label"  # the column of a list, which has no header

Cell = str | list[str]  # a table of text has no lists
Row = tuple[int, Json]  # a line's number, and its values


class JsonNumber(str):
    """A JSON number in its original spelling. Unlike in text cells, its decimal mark is unambiguous."""


class Record(NamedTuple):
    line: int
    label_columns: list[str]
    labels: tuple[Cell, ...]
    path: str
    split: str
    group: str
    first_cell: str  # the first non-empty cell, which is the caption in a row of totals
    separator: str  # between the cells, if the table has a header


@dataclass
class Table:
    path: Path
    header: list[str] | None  # None if each row must have the columns itself
    entries: Iterable[Row]
    separator: str = ""
    sheet: str = ""

    def rows(self, wanted: Collection[str] | None = None) -> Iterable[Row]:
        """The rows, with at least the `wanted` columns. Most tables can be read only once."""
        return self.entries

    def records(self, columns: Columns) -> Iterator[Record]:
        layouts = {}
        wanted = None
        if self.header:
            layouts[tuple(self.header)] = roles, labels = columns.locate(self.path, self.header)
            wanted = [*roles.values(), *labels]
            if self.separator and not columns.marks:  # marks are only a guess so far
                announce_columns(self.header, roles, labels)
        for line, entry in self.rows(wanted):
            keys = tuple(self.header or entry)
            if keys not in layouts:
                layouts[keys] = columns.locate(Path(f"{self.path}, line {line}"), list(keys))
            yield self._record(line, entry, *layouts[keys])

    def _record(self, line: int, entry: Json, roles: dict[str, str], labels: list[str]) -> Record:
        def text(value: object, column: str) -> str:
            if isinstance(value, JsonNumber):
                return value
            if isinstance(value, str):  # a file's name may really hold an invisible character
                return value.strip() if column == roles["path"] else without_invisible(value)
            return _as_text(value, f"{self.path}, line {line}: {column}")

        def cell(column: str) -> Cell:
            value = entry.get(column)
            if isinstance(value, dict) and value.keys() == {"choices"}:  # as Label Studio's CSV files have it
                return json.dumps(value)
            return (
                [text(inner, column) for inner in value] if isinstance(value, list) else text(value, column)
            )

        named = {role: text(entry.get(column), column) for role, column in roles.items()}
        group = named.get("group", "")
        if isinstance(group, JsonNumber):
            group = shortest_number(group)
        first_cell = named["path"]
        if self.separator:
            first_cell = next(filter(None, map(without_invisible, entry.values())), "")
        cells = tuple(map(cell, labels))
        return Record(
            line, labels, cells, named["path"], named.get("split", ""), group, first_cell, self.separator
        )


def announce_columns(header: list[str], roles: dict[str, str], labels: list[str]) -> None:
    used = [f"{name} as {role}" for role, name in roles.items()]
    used.insert(1, f"{some_of(labels)} as label")
    unused = [name for name in header if name and name not in (*roles.values(), *labels)]
    log.info("Columns: %s.%s", ", ".join(used), f" Not used: {some_of(unused)}." if unused else "")


def _as_text(value: object, name: str) -> str:
    if isinstance(value, list | dict):
        raise MpcacheError(f"{name} must be one value, not a list or object.")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float) and math.isinf(value):
        raise MpcacheError(f"{name} is infinite. Correct or remove the line.")
    if isinstance(value, int | float):  # NaN is how data frames write a missing value
        return "" if math.isnan(value) else JsonNumber(shortest_number(repr(value)))
    return str(value or "").strip()
