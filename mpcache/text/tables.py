"""Tables with a column of texts, or two for pairs. Their labels follow the rules of any label table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data.columns import Columns, plain_name
from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.records import Record, named_records
from mpcache.data.table_rows import TOTALS
from mpcache.data.tables import labelled_rows
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log
from mpcache.specs import Json
from mpcache.text.dataset import Text, TextDataset, text_hash, valid_text
from mpcache.text.rows import Rows, read_rows

USUAL_COLUMNS = (
    ("premise", "hypothesis"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("text", "textpair"),
    ("text",),
    ("sentence",),
)
MOST_WORDS_OF_A_TOTAL = 3

Wanted = Sequence[Sequence[str]]  # sets of columns, of which the first that a table has is taken


def wanted_columns(given: str | None, of_model: Sequence[str] = ()) -> Wanted:
    if not given:
        return [of_model, *USUAL_COLUMNS] if of_model else USUAL_COLUMNS
    if len(names := [name.strip() for name in given.split(",")]) > 2:
        raise MpcacheError(f"--text-column takes one column, or two for pairs, not {len(names)}.")
    return [names]


def text_columns(header: Sequence[str], wanted: Wanted) -> tuple[str, ...]:
    """The header's own spelling of the wanted columns, or none."""
    own = {plain_name(name): name for name in header}
    found = (names for names in wanted if all(plain_name(name) in own for name in names))
    return tuple(own[plain_name(name)] for name in next(found, ()))


def table_rows(table: Path, wanted: Wanted) -> Rows:
    return read_rows(table, lambda header: len(text_columns(header, wanted)))


def read_text_table(table: Path, config: SourceConfig | None, wanted: Wanted) -> TextDataset:
    """Without a `config`, only the texts are read."""
    rows = list(table_rows(table, wanted))
    header = list(dict.fromkeys(name for _, row in rows for name in row))
    if not (columns := text_columns(header, wanted)):
        problem = (
            f"has no text column among {some_of(header, 12)}. Name it with --text-column"
            if rows
            else "has no rows"
        )
        raise MpcacheError(f"{table} {problem}.")
    others = [name for name in header if name not in columns]
    if config and _ends_with_totals(rows):
        log.warning("%s, line %d: this row of totals is left out.", table, rows.pop()[0])
    texts, entries, skipped = {}, [], []
    for line, row in rows:
        key, text = f"{table.name.strip()}:{line}", _text_of(row, columns, f"{table}, line {line}")
        if any(text):
            texts[key] = text
            entries.append(
                (line, {name: row.get(name) for name in others} | {columns[0]: key})
            )  # the key stands in for a path
        else:
            skipped.append(Skipped(key, "it has no text"))
    if config:
        read = partial(_records, table, entries, [columns[0], *others])
        labelled = labelled_rows(table, table.parent, config, read)
    else:
        labelled = Dataset(table.parent, [Item(key, "", "") for key in texts])
    items = [item._replace(content=text_hash(texts[item.path])) for item in labelled.items]
    fields: Json = vars(labelled) | {"items": items, "skipped": skipped + labelled.skipped}
    return TextDataset(**fields, texts=texts, columns=columns)


def _records(
    table: Path, entries: list[tuple[int, Json]], header: list[str], columns: Columns
) -> Iterator[Record]:
    columns = replace(columns, path=header[0])
    roles, labels = columns.locate(table, header)
    used = [
        f"{some_of(labels)} as label",
        *(f"{name} as {role}" for role, name in roles.items() if role != "path"),
    ]
    log.info("Columns of %s: %s.", table.name, ", ".join(used))
    return named_records(table, entries, columns, header)


def _text_of(row: Json, columns: tuple[str, ...], where: str) -> Text:
    values = [row.get(name) for name in columns]
    if any(isinstance(value, list | dict | bytes) for value in values):
        raise MpcacheError(f"{where}: {' and '.join(columns)} must be plain text.")
    # NaN, which differs from itself, is how data frames write a missing value.
    return tuple("" if value is None or value != value else valid_text(str(value)) for value in values)


def _ends_with_totals(rows: list[tuple[int, Json]]) -> bool:
    """Whether the last row has a caption such as Total, and otherwise only numbers that no other row has."""
    *earlier, (_, last) = rows
    (_, caption), *rest = [
        (name, str(value).strip()) for name, value in last.items() if str(value).strip()
    ] or [("", "")]
    return (
        bool(TOTALS.fullmatch(caption))
        and len(caption.split()) <= MOST_WORDS_OF_A_TOTAL
        and all(
            not value.strip("0123456789.,") and not any(row.get(name) == last[name] for _, row in earlier)
            for name, value in rest
        )
    )
