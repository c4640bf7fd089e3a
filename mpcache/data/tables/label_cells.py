"""Parsing a table's label cells for each task. Each parser sees all rows, to tell how they are written."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mpcache.config.inputs import DECIMAL_MARKS, SourceConfig
from mpcache.data.spelling import shortest_number, without_invisible
from mpcache.data.tables.columns import Cell, JsonNumber, Record
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import log
from mpcache.tasks import MULTILABEL, TASKS

USUAL_SEPARATORS = ";|,"
# A label may stand in round brackets, so those count only around quotes, numbers or nothing.
COLLECTION = re.compile(
    r"""\[(.*)\]|(?:frozenset\()?\{(.*)\}\)?|(?:c|set|frozenset)?\((['"].*|np\..*|[\d\s.,]*)\)"""
)
LIST_ENTRY = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")
NUMPY_SCALAR = re.compile(r"""np\.\w+\(('[^']*'|"[^"]*"|[\d.]+)\)""")
CHOICES = re.compile(r"""\{\s*['"]choices['"]\s*:\s*(\[.*\])\s*\}""")  # Label Studio's several answers
JSON_OBJECT = re.compile(r"""(\[\s*)?\{\s*"[^"]*"\s*:""")

PRESENT = {"1", "true", "yes", "y", "x"}
ABSENT = {"0", "false", "no", "n"}
MARKS = {*PRESENT, *ABSENT, ""}
FRACTION_OF_MARKS = 0.75
UNLABELLED = "Unlabeled"  # Roboflow's column for the images that have no class

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
WHOLE = re.compile(r"[+-]?\d+")
MISSING_NUMBERS = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
LARGEST_VALUE = 1e15  # whose square still fits float32
OTHER_MARK = {".": ",", ",": "."}
# Matches a whole number that has this mark as its thousands separator.
GROUPED = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in OTHER_MARK}


class LabelCells(NamedTuple):
    table: Path
    columns: list[str]
    lines: list[int]
    rows: list[tuple[Cell, ...]]

    def fault(self, line: int, problem: str) -> MpcacheError:
        return MpcacheError(f"{self.table}, line {line}: {problem}")

    def with_equal_numbers_merged(self) -> "LabelCells":
        """Merge JSON numbers such as 1 and 1.0. If each number has only one spelling, it is kept."""
        cells = (cell if isinstance(cell, list) else [cell] for row in self.rows for cell in row)
        written = {value for cell in cells for value in cell if isinstance(value, JsonNumber)}
        if len(set(map(shortest_number, written))) == len(written):
            return self

        def merged(cell: Any) -> Any:
            if isinstance(cell, list):
                return list(map(merged, cell))
            return shortest_number(cell) if isinstance(cell, JsonNumber) else cell

        return self._replace(rows=[tuple(map(merged, row)) for row in self.rows])

    def with_choices_listed(self) -> "LabelCells":
        """Read Label Studio's cells. Beside one with several choices, plain text is a single choice."""
        rows = []
        has_choices = False
        for line, [cell] in zip(self.lines, self.rows, strict=True):
            found = CHOICES.fullmatch(cell) if isinstance(cell, str) else None
            if found:
                cell = _unbracketed(found[1])
                has_choices = True
            elif isinstance(cell, str) and JSON_OBJECT.match(cell):
                raise self.fault(
                    line, "the label is a JSON object, such as a box. mpcache labels whole images."
                )
            rows.append(cell)
        if not has_choices:
            return self
        return self._replace(rows=[([cell] if cell and isinstance(cell, str) else cell,) for cell in rows])

    def are_marks(self) -> bool:
        """Whether the cells say yes or no. A few may be faulty, and are then reported by their line."""
        marks = [_mark(cell) if isinstance(cell, str) else None for row in self.rows for cell in row]
        known = sum(mark in MARKS for mark in marks)
        return not PRESENT.isdisjoint(marks) and known >= FRACTION_OF_MARKS * len(marks)

    def texts(self) -> Iterator[tuple[int, list[str]]]:
        for line, row in zip(self.lines, self.rows, strict=True):
            texts = [cell for cell in row if isinstance(cell, str)]
            if len(texts) < len(row):
                raise self.fault(
                    line,
                    "the label must be one value, not a list. For several labels, give --task multilabel; "
                    "several numbers need a key each.",
                )
            yield line, texts


def parse_labels(table: Path, records: list[Record], config: SourceConfig) -> list[str | None]:
    """Return each record's label for the task. None marks an unlabelled row."""
    task = TASKS[config.task]
    columns = records[0].label_columns if records else []
    cells = LabelCells(table, columns, [r.line for r in records], [r.labels for r in records])
    if not task.has_classes:
        mark = DECIMAL_MARKS.get(config.decimal_mark or "")
        return _numeric_labels(cells, mark, records[0].separator if records else "")
    if task.has_one_label:
        return _single_labels(cells.with_equal_numbers_merged())
    if len(columns) == 1:
        return _listed_labels(cells.with_equal_numbers_merged(), config.label_separator)
    return _marked_labels(cells)


def _single_labels(cells: LabelCells) -> list[str | None]:
    if len(cells.columns) > 1:
        return _one_mark_each(cells)
    listed = cells.with_choices_listed()
    if listed is not cells:
        cells = cells._replace(rows=[(cell[0] if len(cell) == 1 else cell or "",) for [cell] in listed.rows])
    return [text if without_invisible(text) else None for _, [text] in cells.texts()]


def _one_mark_each(cells: LabelCells) -> list[str | None]:
    if not cells.are_marks():
        raise MpcacheError("Several label columns need --task multilabel or --task regression.")
    labels: list[str | None] = []
    for line, label in zip(cells.lines, _marked_labels(cells), strict=True):
        names = MULTILABEL.names_in(label) if label else []
        if len(names) > 1:
            raise cells.fault(line, f"the image has the labels {shortlist(names)}. Give --task multilabel.")
        labels.append(names[0] if names else None)
    return labels


def _listed_labels(cells: LabelCells, separator: str | None) -> list[str | None]:
    """Read a single column in which each cell lists an image's labels."""
    values = [_unbracketed(cell) for [cell] in cells.with_choices_listed().rows]
    if any(values) and all(isinstance(cell, str) and _mark(cell) in MARKS for cell in values):
        raise MpcacheError(
            f"{cells.table}: {cells.columns[0]} says yes or no, and names no labels. List all such columns "
            "in --label-column or, for just this one, use --task classification."
        )
    separator = separator or _separator_in([cell for cell in values if isinstance(cell, str)], cells.table)
    labels: list[str | None] = []
    for line, cell in zip(cells.lines, values, strict=True):
        written = cell.split(separator) if isinstance(cell, str) else cell
        names = list(map(without_invisible, written))
        if len(set(names)) < len(names) and set(names) <= {"0", "1", "0.0", "1.0"}:
            raise cells.fault(
                line,
                "this is a row of zeros and ones, not of names. Give each label a column, and list the "
                "columns in --label-column.",
            )
        labels.append(MULTILABEL.make_label(filter(None, names)))
    if empty := labels.count(MULTILABEL.make_label([])):
        log.warning("%s: %d rows list no label, and count as images that show none.", cells.table, empty)
    return labels


def _marked_labels(cells: LabelCells) -> list[str | None]:
    """Read one yes/no column per label. An empty cell means no, unless the table has an explicit no."""
    rows = [(line, list(map(_mark, texts))) for line, texts in cells.texts()]
    says_no = any(mark in ABSENT for _, marks in rows for mark in marks)
    known = PRESENT | (ABSENT if says_no else {""})
    labels: list[str | None] = []
    for line, marks in rows:
        if says_no and not any(marks):
            labels.append(None)
            continue
        for column, mark in zip(cells.columns, marks, strict=True):
            if mark not in known:
                raise cells.fault(line, f"{column} is {repr(mark) if mark else 'empty'}. It must be 0 or 1.")
        marked = (column for column, mark in zip(cells.columns, marks, strict=True) if mark in PRESENT)
        labels.append(MULTILABEL.make_label(column for column in marked if column != UNLABELLED))
    if never := [c for i, c in enumerate(cells.columns) if not any(m[i] in PRESENT for _, m in rows)]:
        log.warning("%s: no image has these labels, so they are left out: %s.", cells.table, shortlist(never))
    return labels


def _mark(text: str) -> str:
    """Normalise a yes/no cell: text becomes lower case, and 1.0 or 1e+00 becomes 1."""
    return f"{float(text):.15g}" if NUMBER.fullmatch(text) else text.lower()


def _unbracketed(cell: Cell) -> Cell:
    """Parse a list, array, tuple or set as Python or R prints it, which is how data frames save them."""
    found = COLLECTION.fullmatch(cell) if isinstance(cell, str) else None
    if not found:
        return cell
    inside = NUMPY_SCALAR.sub(r"\1", next(filter(None, found.groups()), ""))
    if re.fullmatch(r"[\d\s.]*", inside):
        return inside.split()
    try:
        return [str(name) for name in json.loads(f"[{inside}]", parse_int=str, parse_float=str)]
    except (ValueError, RecursionError):
        return ["".join(forms) for forms in LIST_ENTRY.findall(inside)]


def _separator_in(texts: list[str], table: Path) -> str:
    found = [mark for mark in USUAL_SEPARATORS if any(mark in text for text in texts)]
    if len(found) > 1:
        raise MpcacheError(
            f"{table}: its labels hold {' and '.join(map(repr, found))}. Say which lies between two labels "
            "with --label-separator."
        )
    spaced = next((text for text in texts if " " in text), None)
    if spaced and not found:
        raise MpcacheError(
            f"{table}: {spaced[:40]!r} could be one label or several. Give --label-separator ' ' to split "
            "at spaces, or --label-separator ';' to keep it whole."
        )
    return (found or USUAL_SEPARATORS)[0]


def _numeric_labels(cells: LabelCells, decimal_mark: str | None, cell_separator: str) -> list[str | None]:
    """Parse regression targets. Thousands separators are accepted only if `decimal_mark` is given."""
    rows = list(cells.texts())
    mark = decimal_mark or _evident_mark(cells, rows, cell_separator)
    labels: list[str | None] = []
    for line, texts in rows:
        values = []
        for column, text in zip(cells.columns, texts, strict=True):
            if text.lower() in MISSING_NUMBERS:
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
