"""Sources of texts: telling them from those of images, and reading their tables."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Item, Skipped, Text, TextDataset, joined, text_hash, valid_text
from mpcache.data.formats import has_image_suffix
from mpcache.data.labels import unify_labels
from mpcache.data.layouts.found_tables import GUESS_WORDS
from mpcache.data.layouts.held_rows import plain_rows
from mpcache.data.listing import STRAY_IMAGES, find_images, split_mentioned, split_named, split_words
from mpcache.data.sources import Source
from mpcache.data.tables.columns import Columns, MissingColumnError, Record, Table, TextColumns, plain_name
from mpcache.data.tables.datasets import labelled_rows
from mpcache.data.tables.delimited import TOTALS
from mpcache.data.tables.reading import SUFFIXES, open_tables
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import log
from mpcache.specs import Json

MAX_CAPTION_WORDS = 3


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
            f"{path} has no text column among {shortlist(header, 12)}. Name it with --text-column."
        )
    if config and _ends_with_totals(rows):
        log.warning("%s, line %d: this row of totals is left out.", path, rows.pop()[0])

    dataset = TextDataset(path.parent, [], columns=columns)
    entries = []
    for line, row in rows:
        key = f"{path.name.strip()}:{line}"
        text = _read_text(row, columns, f"{path}, line {line}")
        if any(text):
            dataset.texts[key] = text
            entries.append((line, row | {columns[0]: key}))
        else:
            dataset.skipped.append(Skipped(key, "it has no text"))
    dataset.items = [Item(key, "", "") for key in dataset.texts]
    if config:
        keyed = Table(path, [name for name in header if name not in columns[1:]], entries)
        labelled = labelled_rows(path, path.parent, config, partial(_records, keyed, columns[0]))
        dataset.items = labelled.items
        dataset.task = labelled.task
        dataset.quantities = labelled.quantities
        dataset.skipped += labelled.skipped
    dataset.items = [item._replace(content=text_hash(dataset.texts[item.path])) for item in dataset.items]
    return dataset


def _records(table: Table, key_column: str, columns: Columns) -> Iterator[Record]:
    """A text's key takes the place that a path has in a table of images."""
    assert table.header
    columns = replace(columns, path=key_column)
    roles, labels = columns.locate(table.path, table.header)
    used = [f"{name} as {role}" for role, name in roles.items() if role != "path"]
    log.info("Columns of %s: %s.", table.path.name, ", ".join([f"{shortlist(labels)} as label", *used]))
    return table.records(columns)


def _read_text(row: Json, columns: tuple[str, ...], where: str) -> Text:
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
        and len(caption.split()) <= MAX_CAPTION_WORDS
        and all(
            not value.strip("0123456789.,") and not any(row.get(name) == last[name] for _, row in earlier)
            for name, value in rest
        )
    )


@dataclass(frozen=True)
class TextSource(Source):
    is_text: ClassVar[bool] = True

    column: str | None = None  # as the user named it
    read_benchmark: Callable[[Path, bool], TextDataset | None] = lambda path, with_labels: None

    def read(
        self, config: SourceConfig, reading: str | None = None, cached_root: Path | None = None
    ) -> TextDataset:
        return self.read_texts(config)

    def read_texts(self, config: SourceConfig | None, of_model: Sequence[str] = ()) -> TextDataset:
        """Read labelled texts or, without a `config`, the texts alone. `of_model` are a model's columns."""
        dataset = None if self.column else self.read_benchmark(self.path, config is not None)
        if dataset and config and config.task != dataset.task.name:
            raise MpcacheError(f"{self} is a SuperGLUE task, which has one class for each pair of texts.")
        dataset = dataset or self._read_tables(config, TextColumns.named(self.column, of_model))
        if not dataset.items:
            raise MpcacheError(f"{self} lists no text{' with a label' if config else ''}.")
        if of_model and len(of_model) != len(dataset.columns):
            kinds = {1: "single texts", 2: "pairs of texts"}
            raise MpcacheError(
                f"The model takes {kinds[len(of_model)]}, and {self} has {kinds[len(dataset.columns)]}. "
                "Name the columns with --text-column."
            )
        if config:
            unify_labels(dataset, self, config)
        return dataset

    def has_only_texts(self) -> bool:
        """Judge by the first row. A column of images makes a table of images, whatever else it has."""
        path = next((path for path, split in self.tables().items() if split in ("", "train")), None)
        if path is None:
            return False
        with self._open(path, TextColumns()) as table:
            _, row = next(iter(table.rows()), (0, {}))
        columns = TextColumns().find(list(row))
        if not columns or Source(path).holds_images:  # Parquet can hold the images themselves
            return False
        others = {name: str(value) for name, value in row.items() if name not in columns}
        for name in Columns().matching("path", list(others)):
            if plain_name(name) != "id" or self._is_id_of_an_image(others[name], path):
                return False
        if any(map(has_image_suffix, others.values())):
            return False
        return not (self.path.is_dir() and len(find_images(self.path)) >= STRAY_IMAGES)

    def tables(self) -> dict[Path, str]:
        """The source's tables, with the splits that their names give."""
        if not self.path.is_dir():
            is_file = self.path.suffix.lower() in (*SUFFIXES, ".txt") and self.path.is_file()
            return {self.path: ""} if is_file or self.memory else {}
        paths = [
            path
            for path in sorted(self.path.iterdir())
            if path.suffix.lower() in SUFFIXES
            and path.name[0] not in ".~"
            and not GUESS_WORDS & set(split_words(path.name))
        ]
        # Beside train.csv, a file such as train_stats.json is no part of the training split.
        plain = {split_named(path.stem) for path in paths}
        splits = {}
        for path in paths:
            split = split_mentioned(path.name)
            if split and (split_named(path.stem) or split not in plain):
                splits[path] = split
        return splits or ({paths[0]: ""} if len(paths) == 1 else {})

    @contextmanager
    def _open(self, path: Path, columns: TextColumns) -> Iterator[Table]:
        if self.memory:
            yield Table(path, None, enumerate(plain_rows(self.memory)))
            return
        with open_tables(path, columns) as tables:
            if len(tables) != 1:
                raise MpcacheError(
                    f"{path} needs exactly one sheet with a text column, and has {len(tables)}."
                )
            yield tables[0]

    def _is_id_of_an_image(self, value: str, table: Path) -> bool:
        images = find_images(Path() if self.memory else table.parent)
        return any(Path(image).stem.lstrip("0") == Path(value).name.lstrip("0") for image in images)

    def _read_tables(self, config: SourceConfig | None, columns: TextColumns) -> TextDataset:
        tables = self.tables()
        if not tables and not self.path.exists():
            raise MpcacheError(f"{self} does not exist.")
        if not tables:
            raise MpcacheError(f"{self} is no table of texts, and no folder with a train.csv.")
        if repeated := [stem for stem, count in Counter(path.stem for path in tables).items() if count > 1]:
            raise MpcacheError(f"{self} has {repeated[0]} in several formats. Move all but one away.")
        parts = {}
        warnings = []
        for path, split in tables.items():
            try:
                with self._open(path, columns) as table:
                    part = read_text_table(table, config, columns)
            except MissingColumnError as error:
                if split != "test" or error.role != "label" or len(tables) == 1:
                    raise
                warnings.append(f"{path.name} is left out, since it has no label column.")
                continue
            parts[path.name] = part.with_default_split(split)
        first = next(iter(parts.values()))
        if len({tuple(map(plain_name, part.columns)) for part in parts.values()}) > 1:
            raise MpcacheError(
                f"The tables in {self} have different text columns. Name them with --text-column."
            )
        layout = f"the texts in {' and '.join(first.columns)} of {', '.join(parts)}"
        texts = {key: text for part in parts.values() for key, text in part.texts.items()}
        return replace(joined(list(parts.values()), layout), texts=texts, warnings=warnings)
