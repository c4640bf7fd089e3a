"""Choosing how to read a folder or an archive: by its shards, tables, folders or file names."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset, Item
from mpcache.data.labels import has_no_classes
from mpcache.data.layouts.class_folders import read_class_folders, unplaced, with_labels_from_names
from mpcache.data.layouts.found_tables import LISTS, TABLES, read_found_tables
from mpcache.data.layouts.masks import find_masks
from mpcache.data.layouts.shards import read_shards
from mpcache.data.listing import Listing, packed_images, refuse_unsupported, unread_archives
from mpcache.data.tables.annotations import Annotation, AnnotationError, find_annotations, refuse_unread
from mpcache.data.tables.columns import Columns, MissingColumnError, NoLabelTableError
from mpcache.errors import MpcacheError, shortlist
from mpcache.tasks import TASKS

# A cache records one of these, so that it is updated the way it was made.
SHARDS = "shards"
BY_TABLES = "tables"
BY_FOLDERS = "folders"
BY_NAMES = "file names"
FIRST_RELEASE = "first"


def needs_table(config: SourceConfig) -> bool:
    return Columns.of(config).named != Columns() or not TASKS[config.task].has_one_label


def read_listing(listing: Listing, config: SourceConfig, reading: str | None = None) -> Dataset:
    """Read the files by the given reading, or else by the first that gives labels."""
    masks = set() if reading == FIRST_RELEASE else find_masks(listing)
    listing = listing._replace(images=[path for path in listing.images if path not in masks])
    readers = _Readers(listing, config)
    attempts: list[tuple[str, Callable[[], Dataset | None]]] = [
        (SHARDS, readers.shards),
        (BY_TABLES, partial(readers.tables, TABLES)),
        (BY_FOLDERS, readers.class_folders),
        (BY_TABLES, partial(readers.tables, LISTS)),
        (BY_NAMES, readers.file_names),
        (BY_FOLDERS, readers.single_folder),
    ]
    if reading == FIRST_RELEASE:
        attempts = [(reading, partial(read_class_folders, listing, literally=True))]
    for name, read in attempts:
        dataset = read() if reading in (None, name) else None
        if dataset and any(item.label for item in dataset.items):
            if not reading and name in (BY_FOLDERS, BY_NAMES):
                readers.refuse_other_labels(dataset)
            if name == BY_FOLDERS and not config.class_depth:
                _refuse_packed_images(listing)
            if masks:
                dataset.warnings.append(f"{len(masks):,} masks are left out: {shortlist(sorted(masks), 3)}.")
            return replace(readers.finished(dataset), reading=name)
    if reading and reading != FIRST_RELEASE and not readers.faults:
        raise MpcacheError(
            f"The cache was made from {listing.root} by its {reading}, which no longer give any labels. "
            "Restore them, or start afresh with --force."
        )
    raise readers.refusal()


class _Readers:
    """Each method reads the listing in one way, or returns None. An image may get an empty label."""

    def __init__(self, listing: Listing, config: SourceConfig) -> None:
        self.listing = listing
        self.config = config
        self.faults: list[MpcacheError] = []  # of the tables that were passed over, and that may have labels
        self._needs_table = needs_table(config)

    def shards(self) -> Dataset | None:
        try:
            return None if self.config.class_depth else read_shards(self.listing, self.config)
        except MissingColumnError as error:  # a tar file may have class folders instead
            if (self.listing.root / self.listing.containers[0]).suffix.lower() != ".tar":
                raise
            self.faults.append(error)
            return None

    def tables(self, suffixes: tuple[str, ...]) -> Dataset | None:
        if self.config.class_depth:
            return None
        dataset, faults = read_found_tables(self.listing, self.config, suffixes, self._annotations)
        self.faults += faults
        if not dataset:
            return None
        in_folders: list[Item] = []
        with suppress(MpcacheError):
            in_folders = [item for item in self._folders.items if item.label]
        of_folders = {item.path: item.label for item in in_folders}
        agrees = all(of_folders.get(item.path, item.label) == item.label for item in dataset.items)
        has_classes = len(set(of_folders.values())) > 1 and not has_no_classes(in_folders)
        if has_classes and not (agrees or self._needs_table) and has_no_classes(dataset.items):
            problem = f"{dataset.layout} has another value in each row, so those are no classes."
            self.faults.append(NoLabelTableError(f"In {dataset.root}, {problem}"))
            return None
        dataset = _with_class_folders(dataset, in_folders)
        if len(set(of_folders.values())) > 1 and 2 * len(dataset.items) < len(in_folders):
            problem = f"{dataset.layout} lists under half of the images. To use it, give it as the source."
            kind = NoLabelTableError if agrees else MpcacheError
            self.faults.append(kind(f"In {dataset.root}, {problem}"))
            return None
        known = {item.path for item in dataset.items} | {skip.path for skip in dataset.skipped}
        if unlisted := [path for path in self.listing.images if path not in known]:
            dataset.warnings.append(
                f"{len(unlisted):,} images are not in {dataset.layout}, and are left out: "
                f"{shortlist(unlisted, 3)}."
            )
        return dataset

    def class_folders(self) -> Dataset | None:
        if self._needs_table:
            return None
        training = [item for item in self._folders.items if item.split in ("", "train")]
        return self._folders if not training or any(item.label for item in training) else None

    def file_names(self) -> Dataset | None:
        return None if self._needs_table or self.faults else with_labels_from_names(self._folders)

    def single_folder(self) -> Dataset | None:
        """One folder of any name may hold the images, just to have their features extracted."""
        if self._needs_table or self.faults:
            return None
        dataset = read_class_folders(self.listing, depth=1)
        return dataset if len(dataset.classes) == 1 and not dataset.split_sizes else None

    def refuse_other_labels(self, dataset: Dataset) -> None:
        """Names are not taken for labels while a file that was not read may say otherwise."""
        if self.config.class_depth:
            return
        if serious := [f for f in self.faults if not isinstance(f, NoLabelTableError | AnnotationError)]:
            raise MpcacheError(f"{serious[0]} If the folders are the classes, give --class-depth 1.")
        refuse_unread(self.listing.root, self._annotations, dataset.classes)

    def finished(self, dataset: Dataset) -> Dataset:
        """Skip the images that have no label, and name all else that may be part of the dataset."""
        items = [item for item in dataset.items if item.label]
        skipped = [unplaced(self.listing, item.path) for item in dataset.items if not item.label]
        warnings = dataset.warnings + [f"A table is passed over. {fault}" for fault in self.faults[:3]]
        if lost := sorted({item.split for item in dataset.items} - {item.split for item in items} - {""}):
            warnings.append(f"The {shortlist(lost)} images have no labels, and are left out.")
        if unread := unread_archives(self.listing, dataset):
            warnings.append(
                f"No image is taken from {shortlist(unread)}. Unpack it, or give it as a source of its own."
            )
        return replace(dataset, items=items, skipped=dataset.skipped + skipped, warnings=warnings)

    def refusal(self) -> MpcacheError:
        if self.faults:
            return self.faults[0]
        root = self.listing.root
        refuse_unread(root, self._annotations, ())
        if self._needs_table:
            asked = "--*-column" if TASKS[self.config.task].has_one_label else f"--task {self.config.task}"
            return MpcacheError(
                f"{root} is a folder without labels in a table, and {asked} needs a label table."
            )
        if not self.listing.images:
            for path in self.listing.others:
                refuse_unsupported(root / path)
        message = (
            f"{root} has no class folders with images. Put each class's images in a folder of its own, "
            "such as cat/1.jpg or train/cat/1.jpg, or give a label table in place of the folder."
        )
        if folders := sorted({path.split("/")[-2] for path in self.listing.images if "/" in path}):
            names = shortlist(folders, 3)
            message += f" Names such as {names} count as splits or batches; for classes, give --class-depth."
        return MpcacheError(message)

    @cached_property
    def _annotations(self) -> list[Annotation]:
        return find_annotations(self.listing)

    @cached_property
    def _folders(self) -> Dataset:
        return read_class_folders(self.listing, self.config.class_depth)


def _refuse_packed_images(listing: Listing) -> None:
    if packed := packed_images(listing):
        raise MpcacheError(
            f"{listing.root} has images in {shortlist(packed)} that its class folders lack. Unpack them or "
            "move them away. To read only the folders, give --class-depth 1."
        )


def _with_class_folders(dataset: Dataset, in_folders: list[Item]) -> Dataset:
    """Add the class folders of the splits that have no table, and warn if the tables overrule others."""
    if not dataset.task.has_one_label:
        return dataset
    labels = {item.path: item.label for item in dataset.items}
    splits = {item.split for item in dataset.items}
    if overruled := [item for item in in_folders if labels.get(item.path, item.label) != item.label]:
        path, folder = overruled[0][:2]
        dataset.warnings.append(
            f"The labels come from {dataset.layout}, and differ from the folder names for {len(overruled):,} "
            f"images: {path} is {labels[path]}, not {folder}. To read the folders, give --class-depth 1."
        )
    others = (item._replace(split=item.split or "train") for item in in_folders if item.path not in labels)
    more = [item for item in others if item.split not in splits]
    if "" in splits or not more:
        return dataset
    return replace(dataset, items=dataset.items + more, layout=f"{dataset.layout}, and class folders")
