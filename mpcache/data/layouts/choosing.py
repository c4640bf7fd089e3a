"""Choosing how to read a folder or an archive: by its shards, tables, folders or file names."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mpcache.config.inputs import SourceConfig
from mpcache.data.columns import Columns, MissingColumnError
from mpcache.data.dataset import Dataset
from mpcache.data.layouts.class_folders import read_class_folders, unplaced
from mpcache.data.layouts.file_names import with_labels_from_names
from mpcache.data.layouts.found_tables import LISTS, TABLES, FoundTables
from mpcache.data.layouts.shards import read_shards
from mpcache.data.listing import Listing
from mpcache.data.unsupported import refuse_unsupported
from mpcache.errors import MpcacheError, some_of
from mpcache.tasks import TASKS

# A cache records one of these, so that it is updated the way it was made.
SHARDS, BY_TABLES, BY_FOLDERS, BY_NAMES, FIRST_RELEASE = "shards", "tables", "folders", "file names", "first"


class Reading(NamedTuple):
    dataset: Dataset
    way: str


def read_listing(listing: Listing, config: SourceConfig, way: str | None = None) -> Reading:
    """Read the files in the given way, or else in the first that gives labels."""
    if way == FIRST_RELEASE:
        return Reading(_labelled(read_class_folders(listing, literally=True), listing, []), way)
    if way in (None, SHARDS) and not config.class_depth and (dataset := read_shards(listing, config)):
        return Reading(dataset, SHARDS)
    passed_over: list[MpcacheError] = []
    if (
        way in (None, BY_TABLES)
        and not config.class_depth
        and (dataset := _by_tables(listing, config, TABLES, passed_over))
    ):
        return Reading(dataset, BY_TABLES)
    needs_table = Columns.of(config) != Columns() or not TASKS[config.task].has_one_label
    folders = (
        Dataset(listing.root, [])
        if needs_table or way == BY_TABLES
        else read_class_folders(listing, config.class_depth)
    )
    if way in (None, BY_FOLDERS) and _has_classes(folders):
        return Reading(_labelled(folders, listing, passed_over), BY_FOLDERS)
    if way in (None, BY_TABLES) and (dataset := _by_tables(listing, config, LISTS, passed_over)):
        return Reading(dataset, BY_TABLES)
    if passed_over and (needs_table or isinstance(passed_over[0], MissingColumnError)):
        raise passed_over[0]
    if needs_table:
        raise MpcacheError(
            f"{listing.root} is a folder without a label table. --task {config.task} and --*-column need one."
            if not TASKS[config.task].has_one_label
            else f"{listing.root} is a folder without a label table, and --*-column is for label tables."
        )
    if way in (None, BY_NAMES) and (dataset := with_labels_from_names(folders)):
        return Reading(_labelled(dataset, listing, passed_over), BY_NAMES)
    only = read_class_folders(listing, depth=1)  # one folder may hold the images just to have them extracted
    if (
        way in (None, BY_FOLDERS)
        and len({item.label for item in only.items} - {""}) == 1
        and not only.split_sizes
    ):
        return Reading(_labelled(only, listing, passed_over), BY_FOLDERS)
    if way:
        raise MpcacheError(
            f"The cache was made from {listing.root} by its {way}, which no longer give any labels. Restore "
            "them, or start afresh with --force."
        )
    raise _no_classes(listing, passed_over)


def _has_classes(dataset: Dataset) -> bool:
    """Whether the training images have labels or, if there are none, any others do."""
    training = [item for item in dataset.items if item.split in ("", "train")]
    return any(item.label for item in training or dataset.items)


def _labelled(dataset: Dataset, listing: Listing, passed_over: list[MpcacheError]) -> Dataset:
    """Skip the images that have no label."""
    items = [item for item in dataset.items if item.label]
    if not items:
        raise _no_classes(listing, passed_over)
    skipped = sorted(
        dataset.skipped + [unplaced(listing, item.path) for item in dataset.items if not item.label]
    )
    unread = [
        error for error in passed_over if isinstance(error, MissingColumnError) and error.role == "label"
    ]
    notes = [f"A table is passed over: {error}" for error in unread[:1] if error.unused]
    return replace(dataset, items=items, skipped=skipped, warnings=dataset.warnings + notes)


def _by_tables(
    listing: Listing, config: SourceConfig, suffixes: tuple[str, ...], passed_over: list[MpcacheError]
) -> Dataset | None:
    found = FoundTables(listing, config, suffixes)
    passed_over += found.passed_over
    if not (dataset := found.dataset()):
        return None
    listed, splits = {item.path for item in dataset.items}, {item.split for item in dataset.items}
    if "" not in splits and dataset.task.has_one_label:  # a split that has no table may have class folders
        with suppress(MpcacheError):
            in_folders = read_class_folders(listing).items
            more = [i for i in in_folders if i.label and i.split not in splits and i.path not in listed]
            if more := [
                item._replace(split=item.split or "train")
                for item in more
                if item.split or "train" not in splits
            ]:
                dataset = replace(
                    dataset, items=dataset.items + more, layout=f"{dataset.layout}, and class folders"
                )
    known = {item.path for item in dataset.items} | {skip.path for skip in dataset.skipped}
    if unlisted := [path for path in listing.images if path not in known]:
        dataset.warnings.append(
            f"{len(unlisted):,} images have no label in {dataset.layout}, and are left out: "
            f"{some_of(unlisted, 3)}."
        )
    return dataset


def _no_classes(listing: Listing, passed_over: list[MpcacheError]) -> MpcacheError:
    for path in listing.others if not listing.images else ():
        refuse_unsupported(Path(listing.root, path))
    tops = sorted({path.partition("/")[0] for path in listing.images if "/" in path})
    unlike = f" {some_of(tops)} look like splits or batches; if they are classes, give --class-depth 1."
    return MpcacheError(
        f"{listing.root} has no class folders with images. Put each class's images in a folder of its own, "
        "such as cat/1.jpg or train/cat/1.jpg, or give a label table in place of the folder."
        + unlike * bool(tops)
        + "".join(f" {error}" for error in passed_over[:1])
    )
