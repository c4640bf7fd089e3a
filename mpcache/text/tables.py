"""Tables with a column of texts, or two for pairs. Their labels follow the rules of any label table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mpcache.config.inputs import SourceConfig
from mpcache.data.columns import Columns, TextColumns
from mpcache.data.dataset import Item, Skipped
from mpcache.data.records import Record, Table
from mpcache.data.table_rows import TOTALS
from mpcache.data.tables import labelled_rows
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log
from mpcache.specs import Json
from mpcache.text.dataset import Text, TextDataset, text_hash, valid_text

MOST_WORDS_OF_A_TOTAL = 3


def read_text_table(table: Table, config: SourceConfig | None, wanted: TextColumns) -> TextDataset:
    """Without a `config`, only the texts are read."""
    path = table.path
    rows = list(table.rows())
    if not rows:
        raise MpcacheError(f"{path} has no rows.")
    header = list(filter(None, table.header or dict.fromkeys(name for _, row in rows for name in row)))
    if twice := [name for name in header if header.count(name) > 1]:
        raise MpcacheError(f"{path} has two columns named {twice[0]}. Rename one.")
    columns = wanted.find(header)
    if not columns:
        raise MpcacheError(
            f"{path} has no text column among {some_of(header, 12)}. Name it with --text-column."
        )
    if config and _ends_with_totals(rows):
        log.warning("%s, line %d: this row of totals is left out.", path, rows.pop()[0])

    dataset = TextDataset(path.parent, [], columns=columns)
    entries = []
    for line, row in rows:
        key = f"{path.name.strip()}:{line}"
        text = _text_of(row, columns, f"{path}, line {line}")
        if any(text):
            dataset.texts[key] = text
            entries.append((line, row | {columns[0]: key}))
        else:
            dataset.skipped.append(Skipped(key, "it has no text"))
    items = [Item(key, "", "") for key in dataset.texts]
    if config:
        keyed = Table(path, [name for name in header if name not in columns[1:]], entries)
        labelled = labelled_rows(path, path.parent, config, partial(_records, keyed, columns[0]))
        items = labelled.items
        dataset = replace(
            dataset,
            task=labelled.task,
            quantities=labelled.quantities,
            skipped=dataset.skipped + labelled.skipped,
        )
    return replace(
        dataset, items=[item._replace(content=text_hash(dataset.texts[item.path])) for item in items]
    )


def _records(table: Table, key_column: str, columns: Columns) -> Iterator[Record]:
    """A text's key takes the place that a path has in a table of images."""
    assert table.header
    columns = replace(columns, path=key_column)
    roles, labels = columns.locate(table.path, table.header)
    used = [f"{name} as {role}" for role, name in roles.items() if role != "path"]
    log.info("Columns of %s: %s.", table.path.name, ", ".join([f"{some_of(labels)} as label", *used]))
    return table.records(columns)


def _text_of(row: Json, columns: tuple[str, ...], where: str) -> Text:
    values = [row.get(name) for name in columns]
    if any(isinstance(value, list | dict | bytes) for value in values):
        raise MpcacheError(f"{where}: {' and '.join(columns)} must be plain text.")
    # NaN, which differs from itself, is how data frames write a missing value.
    return tuple("" if value is None or value != value else valid_text(str(value)) for value in values)


def _ends_with_totals(rows: list[tuple[int, Json]]) -> bool:
    """Whether the last row has a caption such as Total, and otherwise only numbers that no other row has."""
    *earlier, (_, last) = rows
    filled = [(name, str(value).strip()) for name, value in last.items() if str(value).strip()]
    if not filled:
        return False
    (_, caption), *rest = filled
    return (
        bool(TOTALS.fullmatch(caption))
        and len(caption.split()) <= MOST_WORDS_OF_A_TOTAL
        and all(
            not value.strip("0123456789.,") and not any(row.get(name) == last[name] for _, row in earlier)
            for name, value in rest
        )
    )
