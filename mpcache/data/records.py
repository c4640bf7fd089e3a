"""One row of a label table, and how rows of named values, as in JSON or Parquet, become that."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mpcache.data.columns import Columns
from mpcache.data.spelling import shortest_number
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log
from mpcache.specs import Json

UNNAMED_LABEL = "label"  # the column of a list, which has no header

Cell = str | list[str]  # a table of text has no lists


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


def announce_columns(header: list[str], others: dict[str, str], labels: list[str]) -> None:
    used = [f"{name} as {role}" for role, name in others.items()]
    used.insert(1, f"{some_of(labels)} as label")
    unused = [name for name in header if name and name not in (*others.values(), *labels)]
    log.info("Columns: %s.%s", ", ".join(used), f" Not used: {some_of(unused)}." if unused else "")


def named_records(
    table: Path, entries: Iterable[tuple[int, Json]], columns: Columns, header: list[str] | None = None
) -> Iterator[Record]:
    """Read numbered entries. Without a `header` for all, each entry must have the columns itself."""
    layouts: dict[tuple[str, ...], tuple[dict[str, str], list[str]]] = {}
    for number, entry in entries:
        keys, where = tuple(header or entry), f"{table}, line {number}"
        if keys not in layouts:
            layouts[keys] = columns.locate(table if header else Path(where), list(keys))
        others, labels = layouts[keys]
        named = {role: _text(entry.get(key), f"{where}: {key}") for role, key in others.items()}
        if isinstance(named.get("group"), JsonNumber):
            named["group"] = shortest_number(named["group"])
        cells = tuple(_cell(entry.get(key), f"{where}: {key}") for key in labels)
        yield Record(number, labels, cells, first_cell=named["path"], **named)


def _cell(value: object, name: str) -> Cell:
    if isinstance(value, dict) and value.keys() == {"choices"}:  # Label Studio's, as its CSV files have it
        return json.dumps(value)
    return [_text(inner, name) for inner in value] if isinstance(value, list) else _text(value, name)


def _text(value: object, name: str) -> str:
    if isinstance(value, list | dict):
        raise MpcacheError(f"{name} must be one value, not a list or object.")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float) and math.isinf(value):
        raise MpcacheError(f"{name} is infinite. Correct or remove the line.")
    if isinstance(value, int | float):  # NaN is how data frames write a missing value
        return "" if math.isnan(value) else JsonNumber(shortest_number(repr(value)))
    return value if isinstance(value, JsonNumber) else str(value or "").strip()
