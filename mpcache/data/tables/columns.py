"""A table of named values: which column holds what, and the records that its rows give."""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mpcache.config.inputs import SourceConfig
from mpcache.data.formats import has_image_suffix
from mpcache.data.groups import COLUMN, guessed
from mpcache.data.spelling import shortest_number, without_invisible
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import log
from mpcache.specs import Json

USUAL_NAMES = {
    "path": "path filepath imagepath imgpath relativepath file filename imagefile imagefilename "
    "imagename image img fname",
    "label": "label labels class classname labelname category target",
    "split": "split set subset partition",
    "group": "group groupid patient patientid subject subjectid site siteid video videoid",
}
USUAL_TEXT_COLUMNS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("text",),
    ("sentence",),
)
NO_COLUMN = "none"
ANY_COLUMN = "auto"  # takes back a cache's --group-column
# These count only if no usual name is there, and the earlier the more.
SUBJECTS = (
    "patient subject person participant individual donor animal plant case lesion specimen slide study exam "
    "scan series wafer tile part item object product serial sequence track clip scene session"
)
WEAKER_NAMES = {
    "path": "imageid imgid imageurl idcode id",
    "label": "choice choices cls",
    "group": " ".join(f"{name}{end}" for name in SUBJECTS.split() for end in ("id", "uid", "no", "number")),
}
UNNAMED_LABEL = "label"  # the column of a list, which has no header
Cell = str | list[str]  # a table of text has no lists
Row = tuple[int, Json]  # a line's number, and its values


class NoLabelTableError(MpcacheError):
    """The file is some other kind of table, or no table at all."""


class MissingColumnError(NoLabelTableError):
    def __init__(self, message: str, role: str = "", unused: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.role = role
        self.unused = tuple(unused)


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The column names that the user gave. None looks for a usual name; "none" ignores the column."""

    path: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None
    marks: tuple[str, ...] = ()  # the label columns of a table that has one for each class

    @classmethod
    def of(cls, config: SourceConfig) -> "Columns":
        return cls(
            path=config.path_column,
            label=config.label_column,
            split=config.split_column,
            group=None if config.group_column == ANY_COLUMN else config.group_column,
        )

    @property
    def named(self) -> "Columns":
        """These, without `--group-column none`, which suits any source."""
        return replace(self, group=None) if self.group == NO_COLUMN else self

    def matching(self, role: str, header: list[str]) -> list[str]:
        given = getattr(self, role)
        if given == NO_COLUMN:
            return []
        wanted = [plain_name(given)] if given else USUAL_NAMES[role].split()
        if given and role == "label":
            wanted += map(plain_name, given.split(","))
        weaker = [] if given else WEAKER_NAMES.get(role, "").split()
        plain = {name: plain_name(name) for name in header}
        ranks = ([name for name in header if plain[name] in names] for names in (wanted, *zip(weaker)))
        return next(filter(None, ranks), [])

    def header_score(self, cells: list[str]) -> int:
        """Count the roles that these cells name."""
        if len(cells) < 2 or any(has_image_suffix(cell.strip()) for cell in cells):
            return 0
        return sum(bool(self.matching(role, cells)) for role in USUAL_NAMES)

    def locate(self, table: Path, header: list[str]) -> tuple[dict[str, str], list[str]]:
        """Return the path, split and group columns by role, and the list of label columns."""
        given: list[str | None] = [self.label]
        if self.label and plain_name(self.label) not in map(plain_name, header):
            given = [name.strip() for name in self.label.split(",") if name.strip()] or [*given]
        found = {role: self._find(role, table, header) for role in USUAL_NAMES if role != "label"}
        rest = [name for name in header if name and name not in (found["path"], found["split"])]
        labels = list(self.marks) or [
            Columns(label=name)._find("label", table, header, rest) for name in given
        ]
        # A label that is called `video` is not also the group, unless the user says so.
        others = {
            role: name
            for role, name in found.items()
            if name and (name not in labels or role == "path" or getattr(self, role))
        }
        return others, list(dict.fromkeys(labels))

    def _find(self, role: str, table: Path, header: list[str], unused: Iterable[str] = ()) -> str:
        names = self.matching(role, header)
        given = getattr(self, role)
        # A column that is called just `label` outranks `category`.
        names = [name for name in names if plain_name(name) == plain_name(given or role)] or names
        if len(names) > 1:
            raise MpcacheError(
                f"{table}: any of {shortlist(names)} could be the {role} column. "
                f"Choose one with --{role}-column, or rename the others."
            )
        if not names and (role in ("path", "label") or given not in (None, NO_COLUMN)):
            hint = " For texts, give probe --text-column." if role == "path" else ""
            raise MissingColumnError(
                f"{table} has no {role} column{f' named {given!r}' if given else ''}. Its columns are "
                f"{shortlist(header, 12)}. Name the right one with --{role}-column.{hint}",
                role,
                unused,
            )
        return names[0] if names else ""


@dataclass(frozen=True)
class TextColumns:
    """Sets of one or two columns of texts. The first set that a table has is taken."""

    choices: Sequence[Sequence[str]] = USUAL_TEXT_COLUMNS

    @classmethod
    def named(cls, given: str | None, of_model: Sequence[str] = ()) -> "TextColumns":
        if not given:
            return cls([of_model, *USUAL_TEXT_COLUMNS]) if of_model else cls()
        names = [name.strip() for name in given.split(",")]
        if len(names) > 2:
            raise MpcacheError(f"--text-column takes one column, or two for pairs, not {len(names)}.")
        return cls([names])

    def find(self, header: Sequence[str]) -> tuple[str, ...]:
        """The header's own spelling of the columns, or none."""
        spellings = {plain_name(name.strip().strip('"')): name for name in header}
        found = (names for names in self.choices if all(plain_name(name) in spellings for name in names))
        return tuple(spellings[plain_name(name)] for name in next(found, ()))

    def header_score(self, cells: list[str]) -> int:
        count = len(self.find(cells))
        return count + bool(Columns().matching("label", cells)) if count else 0


def plain_name(name: str) -> str:
    return re.sub(r"[\s_\-]", "", without_invisible(name)).casefold()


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

    @staticmethod
    def of(path: Path, entries: list[Json]) -> "Table":
        """Its header has every key of the entries, and an entry's place stands for its line."""
        header = list(dict.fromkeys(key for entry in entries for key in entry))
        return Table(path, header, enumerate(entries, 1))

    def rows(self, wanted: Collection[str] | None = None) -> Iterable[Row]:
        """The rows, with at least the `wanted` columns. Most tables can be read only once."""
        return self.entries

    def records(self, columns: Columns) -> Iterator[Record]:
        layouts = {}
        wanted = None
        if self.header:
            roles, labels = columns.locate(self.path, self.header)
            layouts[tuple(self.header)] = (roles, labels)
            wanted = [*roles.values(), *labels]
            if self.separator and not columns.marks:  # marks are only a guess so far
                announce_columns(self.header, roles, labels)
        for line, entry in self.rows(wanted):
            keys = tuple(self.header or entry)
            if keys not in layouts:
                layouts[keys] = columns.locate(Path(f"{self.path}, line {line}"), list(keys))
            roles, labels = layouts[keys]
            record = self._record(line, entry, roles, labels)
            is_guessed = record.group and not (columns.group or _is_usual_group(roles["group"]))
            yield record._replace(group=guessed(COLUMN, record.group)) if is_guessed else record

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
            if isinstance(value, list):
                return [text(inner, column) for inner in value]
            return text(value, column)

        named = {role: text(entry.get(column), column) for role, column in roles.items()}
        group = named.get("group", "")
        if isinstance(group, JsonNumber):
            group = shortest_number(group)
        path = named["path"]
        first_cell = path
        if self.separator:
            first_cell = next(filter(None, map(without_invisible, entry.values())), "")
        cells = tuple(map(cell, labels))
        return Record(line, labels, cells, path, named.get("split", ""), group, first_cell, self.separator)


@cache
def _is_usual_group(column: str) -> bool:
    return plain_name(column) in USUAL_NAMES["group"].split()


def announce_columns(header: list[str], roles: dict[str, str], labels: list[str]) -> None:
    used = [f"{name} as {role}" for role, name in roles.items()]
    used.insert(1, f"{shortlist(labels)} as label")
    unused = [name for name in header if name and name not in (*roles.values(), *labels)]
    log.info("Columns: %s.%s", ", ".join(used), f" Not used: {shortlist(unused)}." if unused else "")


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
