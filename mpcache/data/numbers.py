"""The targets of a regression, written with a decimal point or a decimal comma."""

import json
import re

from mpcache.data.label_cells import NUMBER, LabelCells
from mpcache.data.records import JsonNumber
from mpcache.progress import log

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
LARGEST_VALUE = 1e15  # whose square still fits float32
OTHER_MARK = {".": ",", ",": "."}
# Matches a whole number that has this mark as its thousands separator.
GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in OTHER_MARK}
WHOLE = re.compile(r"[+-]?\d+")


def numeric_labels(cells: LabelCells, decimal_mark: str | None, cell_separator: str) -> list[str | None]:
    """Parse regression targets. Thousands separators are accepted only if `decimal_mark` is given."""
    rows = list(cells.texts())
    mark = decimal_mark or _evident_mark(cells, rows, cell_separator)
    labels: list[str | None] = []
    for line, texts in rows:
        values = []
        for column, text in zip(cells.columns, texts, strict=True):
            if text.lower() in MISSING:
                continue
            value = _value(text, mark, allows_thousands=decimal_mark is not None)
            if value is None:
                hint = "" if decimal_mark else " If it has marks between thousands, give --decimal-mark."
                raise cells.fault(
                    line,
                    f"{column} is {text[:40]!r}. It must be a number such as 1250{mark}5, up to "
                    f"{LARGEST_VALUE:g}, with no unit.{hint}",
                )
            values.append(value)
        labels.append(json.dumps(values) if len(values) == len(texts) else None)
    return labels


def _value(text: str, mark: str, allows_thousands: bool) -> float | None:
    if not isinstance(text, JsonNumber):
        whole, point, fraction = _with_plain_minus(text).partition(mark)
        if allows_thousands and GROUPED[OTHER_MARK[mark]].fullmatch(whole):
            whole = whole.replace(OTHER_MARK[mark], "")
        if OTHER_MARK[mark] in whole + fraction:
            return None
        text = f"{whole}.{fraction}" if point else whole
    return float(text) if NUMBER.fullmatch(text) and abs(float(text)) <= LARGEST_VALUE else None


def _evident_mark(cells: LabelCells, rows: list[tuple[int, list[str]]], cell_separator: str) -> str:
    """Infer the decimal mark. 1.250 alone is ambiguous; a value such as 0.5 beside it settles that."""
    columns: list[list[tuple[int, str]]] = [[] for _ in cells.columns]
    for line, texts in rows:
        for column, text in zip(columns, texts, strict=True):
            if not isinstance(text, JsonNumber):
                column.append((line, _with_plain_minus(text)))
    every = [text for column in columns for _, text in column]
    if _settles(",", every) and not _settles(".", every):
        return ","  # a point is then refused as a mark between thousands
    for name, column in zip(cells.columns, columns, strict=True):
        texts = [text for _, text in column]
        doubtful = [(line, text) for line, text in column if GROUPED["."].fullmatch(text)]
        if not doubtful or _settles(".", texts):
            continue
        line, text = doubtful[0]
        doubt = cells.fault(
            line,
            f"{name} is {text}, which is ambiguous: the point may be a decimal point or lie between "
            "thousands. Give --decimal-mark . for the first, or --decimal-mark , for the second.",
        )
        # No program that writes 950 without decimals would write 1.25 as 1.250.
        looks_grouped = any(map(WHOLE.fullmatch, texts)) and any(t.endswith("0") for _, t in doubtful)
        is_open = not _settles(".", every)
        # Semicolons separate cells where commas are decimal marks; commas do where points are.
        if (looks_grouped and cell_separator != ",") or (is_open and cell_separator == ";"):
            raise doubt
        if looks_grouped or (is_open and cell_separator != ","):
            log.warning("%s It is read as a decimal point.", doubt)
    return "."


def _settles(mark: str, texts: list[str]) -> bool:
    return any(mark in text and not GROUPED[mark].fullmatch(text) for text in texts)


def _with_plain_minus(text: str) -> str:
    return text.replace("\N{MINUS SIGN}", "-")
