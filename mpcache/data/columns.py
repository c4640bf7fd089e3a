"""Which column of a label table holds the path, the label, the split and the group."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data.formats import has_image_suffix
from mpcache.data.spelling import without_invisible
from mpcache.errors import MpcacheError, some_of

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
# These count only if no usual name is there, and the earlier the more.
WEAKER_NAMES = {"path": "imageid imgid imageurl idcode id", "label": "choice choices cls"}


class NoLabelTableError(MpcacheError):
    """The file is some other kind of table, or no table at all."""


class MissingColumnError(NoLabelTableError):
    def __init__(self, message: str, role: str = "", unused: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.role, self.unused = role, tuple(unused)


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
            group=config.group_column,
        )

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
        names, given = self.matching(role, header), getattr(self, role)
        # A column that is called just `label` outranks `category`.
        names = [name for name in names if plain_name(name) == plain_name(given or role)] or names
        if len(names) > 1:
            raise MpcacheError(
                f"{table}: any of {some_of(names)} could be the {role} column. "
                f"Choose one with --{role}-column, or rename the others."
            )
        if not names and (role in ("path", "label") or given not in (None, NO_COLUMN)):
            raise MissingColumnError(
                f"{table} has no {role} column{f' named {given!r}' if given else ''}. Its columns are "
                f"{some_of(header, 12)}. Name the right one with --{role}-column."
                + " For texts, give probe --text-column."
                * (role == "path"),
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
