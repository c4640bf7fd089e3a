"""Telling a source of texts from one of images, and reading it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data import in_memory
from mpcache.data.columns import Columns, MissingColumnError, plain_name
from mpcache.data.dataset import joined
from mpcache.data.formats import has_image_suffix
from mpcache.data.labels import unify_labels
from mpcache.data.layouts.found_tables import GUESS_WORDS
from mpcache.data.listing import STRAY_IMAGES, find_images
from mpcache.data.split_names import split_mentioned, split_named, words_of
from mpcache.errors import MpcacheError
from mpcache.files import is_cache_path
from mpcache.specs import Json
from mpcache.text import superglue
from mpcache.text.dataset import TextDataset
from mpcache.text.rows import SUFFIXES
from mpcache.text.tables import (
    USUAL_COLUMNS,
    Wanted,
    read_text_table,
    table_rows,
    text_columns,
    wanted_columns,
)


def is_text(given: Json) -> bool:
    """Whether these arguments of a job name a source of texts. This reads only a table's first row."""
    source = Path(given["source"])
    if given.get("text_column"):
        return True
    if given.get("path_column") or given.get("root") or is_cache_path(source):
        return False
    if source.is_dir() and superglue.tasks_in(source):
        return True
    try:
        table = next((table for table, split in _tables(source).items() if split in ("", "train")), None)
        has_texts = bool(table and (superglue.form_of(table) or _has_only_texts(table)))
        return has_texts and not (source.is_dir() and len(find_images(source)) >= STRAY_IMAGES)
    except (MpcacheError, OSError):  # the reader of images will say what is wrong
        return False


def refuse_text(given: Json) -> None:
    if is_text(given):
        raise MpcacheError(
            f"{given['source']} holds text, which is not cached. Train on it live, with `mpcache probe`."
        )


def read_texts(
    source: Path, config: SourceConfig | None, column: str | None, of_model: Sequence[str] = ()
) -> TextDataset:
    """Read labelled texts or, without a `config`, the texts alone. `of_model` are a model's columns."""
    dataset = None if column else superglue.read_superglue(source, with_labels=config is not None)
    if dataset and config and config.task != dataset.task.name:
        raise MpcacheError(f"{source} is a SuperGLUE task, which has one class for each pair of texts.")
    dataset = dataset or _read_tables(source, config, wanted_columns(column, of_model))
    if not dataset.items:
        raise MpcacheError(f"{source} lists no text{' with a label' if config else ''}.")
    if of_model and len(of_model) != len(dataset.columns):
        kinds = "single texts", "pairs of texts"
        raise MpcacheError(
            f"The model takes {kinds[len(of_model) - 1]}, and {source} has "
            f"{kinds[len(dataset.columns) - 1]}. Name the columns with --text-column."
        )
    if config:
        unify_labels(dataset, source, config.label_case)
    return dataset


def _tables(source: Path) -> dict[Path, str]:
    """The source's tables, with the splits that their names give."""
    if not source.is_dir():
        is_table = source == in_memory.ROOT or (
            source.suffix.lower() in (*SUFFIXES, ".txt") and source.is_file()
        )
        return {source: ""} if is_table else {}
    tables = [
        path
        for path in sorted(source.iterdir())
        if path.suffix.lower() in SUFFIXES
        and path.name[0] not in ".~"
        and not GUESS_WORDS & set(words_of(path.name))
    ]
    # Beside train.csv, a file such as train_stats.json is no part of the training split.
    plain = {path: split for path in tables if (split := split_named(path.stem))}
    named = {
        path: split
        for path in tables
        if (split := split_mentioned(path.name)) and split not in plain.values()
    }
    return dict(sorted((plain | named).items())) or ({tables[0]: ""} if len(tables) == 1 else {})


def _has_only_texts(table: Path) -> bool:
    """A table with a column of images is a table of images, whatever else it has."""
    _, row = next(table_rows(table, USUAL_COLUMNS), (0, {}))
    if not (columns := text_columns(list(row), USUAL_COLUMNS)):
        return False
    if any(isinstance(value, bytes) for value in row.values()):  # Parquet can hold the images themselves
        return False
    others = {name: str(value) for name, value in row.items() if name not in columns}
    for name in Columns().matching("path", list(others)):
        if plain_name(name) != "id" or _is_id_of_an_image(others[name], table):
            return False
    return not any(map(has_image_suffix, others.values()))


def _is_id_of_an_image(value: str, table: Path) -> bool:
    images = find_images(Path() if table == in_memory.ROOT else table.parent)
    return any(Path(image).stem.lstrip("0") == Path(value).name.lstrip("0") for image in images)


def _read_tables(source: Path, config: SourceConfig | None, wanted: Wanted) -> TextDataset:
    if not (tables := _tables(source)):
        what = "is no table of texts, and no folder with a train.csv" if source.exists() else "does not exist"
        raise MpcacheError(f"{source} {what}.")
    for stem, count in Counter(table.stem for table in tables).items():
        if count > 1:
            raise MpcacheError(f"{source} has {stem} in several formats. Move all but one away.")
    parts, warnings = {}, []
    for table, split in tables.items():
        try:
            part = read_text_table(table, config, wanted)
        except MissingColumnError as error:
            if split != "test" or error.role != "label" or len(tables) == 1:
                raise
            warnings.append(f"{table.name} is left out, since it has no label column.")
            continue
        parts[table.name] = replace(
            part, items=[item._replace(split=item.split or split) for item in part.items]
        )
    first, *others = found = list(parts.values())
    if any(list(map(plain_name, part.columns)) != list(map(plain_name, first.columns)) for part in others):
        raise MpcacheError(
            f"The tables in {source} have different text columns. Name them with --text-column."
        )
    layout = f"the texts in {' and '.join(first.columns)} of {', '.join(parts)}"
    whole: Json = vars(joined([*found], layout)) | {"warnings": warnings}
    return TextDataset(
        **whole, texts={k: v for part in found for k, v in part.texts.items()}, columns=first.columns
    )
