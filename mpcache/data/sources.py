"""Reading a dataset from any of the layouts that mpcache knows."""

from dataclasses import replace
from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data import in_memory
from mpcache.data.columns import Columns
from mpcache.data.containers import is_container, is_folder, open_container, resolved
from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.labels import unify_labels
from mpcache.data.layouts.choosing import BY_TABLES, FIRST_RELEASE, Reading, read_listing
from mpcache.data.layouts.held_rows import read_held_images, read_held_rows
from mpcache.data.layouts.shards import parquet_reader
from mpcache.data.listing import find_images, list_files
from mpcache.data.published import read_published
from mpcache.data.tables import read_table
from mpcache.data.unsupported import refuse_unsupported
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import silenced
from mpcache.tasks import TASKS

PUBLISHED, UNLABELLED = "published", "unlabelled"


def read_dataset(source: Path, config: SourceConfig) -> Dataset:
    return _read(source, config, None).dataset


def read_unlabelled(source: Path, config: SourceConfig) -> Reading:
    if source == in_memory.ROOT:
        return Reading(read_held_images(config), UNLABELLED)
    if not source.exists():
        raise MpcacheError(f"{source} does not exist. Give a folder of images.")
    refuse_unsupported(source)
    if not holds_images(source):
        raise MpcacheError(f"--unlabelled takes a folder or an archive of images, and {source} is neither.")
    if not (items := [Item(path, "", "") for path in find_images(resolved(source))]):
        raise MpcacheError(f"{source} holds no images.")
    return Reading(Dataset(resolved(source), items, layout="images without labels"), UNLABELLED)


def read_for_training(
    source: Path, config: SourceConfig, way: str | None = None, cached_root: Path | None = None
) -> Reading:
    """Read a source in the `way` of an existing cache, and warn if a new one would differ.

    A table whose paths lead nowhere from its own folder may mean those of the cache, in `cached_root`.
    """
    reading = _read(source, config, way, cached_root)
    if way != FIRST_RELEASE:
        reading = reading._replace(dataset=_without_unusable_validation(reading.dataset))
    if way and (way == FIRST_RELEASE or is_folder(source)):
        try:
            with silenced():
                fresh = read_for_training(source, config).dataset
            change = None if fresh.items == reading.dataset.items else f"be read as {fresh.layout}"
        except MpcacheError as error:
            change = f"be refused ({error})"
        if change:
            reading.dataset.warnings.append(
                f"The cache keeps the reading that made it: {reading.dataset.layout}. For a new cache, "
                f"{source} would now {change}, with other images or labels. --force starts afresh."
            )
    return reading._replace(way=way or reading.way)


def _read(source: Path, config: SourceConfig, way: str | None, cached_root: Path | None = None) -> Reading:
    if not (source == in_memory.ROOT or source.exists()):
        raise MpcacheError(f"{source} does not exist. Give a folder of images or a label table.")
    if config.label_separator is not None and (config.task != "multilabel" or not config.label_separator):
        raise MpcacheError("--label-separator needs --task multilabel, and cannot be empty.")
    if config.decimal_mark is not None and config.task != "regression":
        raise MpcacheError("--decimal-mark is for the numbers of --task regression.")
    refuse_unsupported(source)
    if source == in_memory.ROOT:
        reading = Reading(read_held_rows(config), BY_TABLES)
    elif holds_images(source):
        reading = _read_folder(source, config, way)
    else:
        reading = _read_table(source, config, cached_root)
    unify_labels(reading.dataset, source, config.label_case)
    return reading


def holds_images(source: Path) -> bool:
    """Whether the source is a folder or a container of images, and not a table of their paths."""
    if source.suffix.lower() == ".parquet" and is_container(source):
        return bool(open_container(source).names())
    return is_folder(source)


def _read_folder(source: Path, config: SourceConfig, way: str | None) -> Reading:
    if config.root is not None:
        raise MpcacheError(f"{source} is a folder; --root is for label tables.")
    root = resolved(source)
    is_plain = TASKS[config.task].has_one_label and Columns.of(config) == Columns() and not config.class_depth
    if is_plain and source.is_dir() and (dataset := read_published(root)):
        return Reading(dataset, PUBLISHED)
    return read_listing(list_files(root), config, way)


def _read_table(table: Path, config: SourceConfig, cached_root: Path | None) -> Reading:
    root = config.root or table.parent
    if not is_folder(root):
        raise MpcacheError(f"--root {root} is not a folder.")
    if config.class_depth:
        raise MpcacheError(f"{table} is a table, and --class-depth is for class folders.")
    other_root = None if config.root else cached_root
    dataset = read_table(table, resolved(root), config, parquet_reader(table), other_root=other_root)
    return Reading(dataset, BY_TABLES)


def _without_unusable_validation(dataset: Dataset) -> Dataset:
    """Nothing could be chosen on a validation split that shares no class with training."""
    if not dataset.task.has_classes:
        return dataset
    trained, validated = dataset.class_sizes("train"), dataset.class_sizes("val")
    # A single image may well be of a class that training lacks.
    if not trained or validated.total() < 2 or trained.keys() & validated.keys():
        return dataset
    warning = (
        f"The validation split is left out, since it shares no class with the training split: it has "
        f"{some_of(sorted(validated), 3)}, and training has {some_of(sorted(trained), 3)}. "
        "Give both the same names."
    )
    skipped = [
        Skipped(item.path, "its class is not among the training classes") for item in dataset.split("val")
    ]
    items = [item for item in dataset.items if item.split != "val"]
    return replace(
        dataset, items=items, skipped=dataset.skipped + skipped, warnings=[*dataset.warnings, warning]
    )
