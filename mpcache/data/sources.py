"""Sources: what the user gave, before it is read into a Dataset."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from mpcache.config.inputs import SourceConfig
from mpcache.data.containers import is_container, is_folder, open_container, resolved
from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.images.samples import MemoryReader
from mpcache.data.labels import refuse_other_task, unify_labels
from mpcache.data.layouts.choosing import BY_TABLES, FIRST_RELEASE, needs_table, read_listing
from mpcache.data.layouts.held_rows import read_held_images, read_held_rows
from mpcache.data.listing import find_images, list_files, refuse_unsupported
from mpcache.data.tables.annotations import COCO, CVAT, recognise, refuse_unread
from mpcache.data.tables.columns import NO_COLUMN
from mpcache.data.tables.datasets import read_table
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.files import is_cache_path
from mpcache.runtime.progress import silenced

PUBLISHED = "published"
UNLABELLED = "unlabelled"


@dataclass(frozen=True)
class Source:
    """A folder, an archive, a table or a cache; or rows in `memory`, for which `path` is only a name."""

    is_text: ClassVar[bool] = False

    path: Path
    memory: MemoryReader | None = None
    read_published: Callable[[Path], Dataset | None] = lambda folder: None  # knows the papers' datasets

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_cache(self) -> bool:
        return is_cache_path(self.path)

    @property
    def holds_images(self) -> bool:
        """Whether this is a folder or a container of images, and not a table of their paths."""
        if self.path.suffix.lower() == ".parquet" and is_container(self.path):
            return bool(open_container(self.path).members)
        return is_folder(self.path)

    def read(
        self, config: SourceConfig, reading: str | None = None, cached_root: Path | None = None
    ) -> Dataset:
        """Read the labelled samples. A cache gives its `reading`, and its root for a moved table."""
        if not (self.memory or self.path.exists()):
            raise MpcacheError(f"{self} does not exist. Give a folder of images or a label table.")
        if config.label_separator is not None and (config.task != "multilabel" or not config.label_separator):
            raise MpcacheError("--label-separator needs --task multilabel, and cannot be empty.")
        if config.decimal_mark is not None and config.task != "regression":
            raise MpcacheError("--decimal-mark is for the numbers of --task regression.")
        refuse_unsupported(self.path)
        if self.memory:
            dataset = replace(read_held_rows(self.memory, config), reading=BY_TABLES)
        elif self.holds_images:
            dataset = self._read_folder(config, reading)
        else:
            dataset = replace(self._read_table(config, cached_root), reading=BY_TABLES)
        unify_labels(dataset, self, config)
        dataset.finds_groups = config.group_column != NO_COLUMN
        return dataset

    def read_for_training(
        self, config: SourceConfig, reading: str | None = None, cached_root: Path | None = None
    ) -> Dataset:
        """Also refuse what cannot be meant, and warn if `reading` is not what a new cache would take."""
        dataset = self.read(config, reading, cached_root)
        if not config.names_task:
            refuse_other_task(dataset, self)
        if reading != FIRST_RELEASE and dataset.task.has_classes:
            _leave_out_unusable_validation(dataset)
        if reading and (reading == FIRST_RELEASE or is_folder(self.path)):
            dataset.warnings += self._fresh_reading_warnings(config, dataset)
        return replace(dataset, reading=reading or dataset.reading)

    def read_unlabelled(self, config: SourceConfig) -> Dataset:
        if self.memory:
            return replace(read_held_images(self.memory, config), reading=UNLABELLED)
        if not self.path.exists():
            raise MpcacheError(f"{self} does not exist. Give a folder of images.")
        refuse_unsupported(self.path)
        if not self.holds_images:
            raise MpcacheError(f"--unlabelled takes a folder or an archive of images, and {self} is neither.")
        root = resolved(self.path)
        items = [Item(path, "", "") for path in find_images(root)]
        if not items:
            raise MpcacheError(f"{self} holds no images.")
        return Dataset(root, items, layout="images without labels", reading=UNLABELLED)

    def _read_folder(self, config: SourceConfig, reading: str | None) -> Dataset:
        if config.root is not None:
            raise MpcacheError(f"{self} is a folder; --root is for label tables.")
        root = resolved(self.path)
        is_plain = root.is_dir() and not (needs_table(config) or config.class_depth)
        published = self.read_published(root) if is_plain else None
        if published:
            return replace(published, reading=PUBLISHED)
        return read_listing(list_files(root), config, reading)

    def _read_table(self, config: SourceConfig, cached_root: Path | None) -> Dataset:
        root = config.root or self.path.parent
        if not is_folder(root):
            raise MpcacheError(f"--root {root} is not a folder.")
        if config.class_depth:
            raise MpcacheError(f"{self} is a table, and --class-depth is for class folders.")
        annotation = recognise(self.path.parent, self.path.name)
        if annotation and annotation.format not in (CVAT, COCO):
            refuse_unread(self.path.parent, [annotation], ())
        return read_table(self.path, resolved(root), config, other_root=None if config.root else cached_root)

    def _fresh_reading_warnings(self, config: SourceConfig, dataset: Dataset) -> list[str]:
        try:
            with silenced():
                fresh = self.read_for_training(config)
            if fresh.items == dataset.items:
                return []
            change = f"be read as {fresh.layout}"
        except MpcacheError as error:
            change = f"be refused ({error})"
        return [
            f"The cache keeps the reading that made it: {dataset.layout}. For a new cache, "
            f"{self} would now {change}, with other images or labels. --force starts afresh."
        ]


def _leave_out_unusable_validation(dataset: Dataset) -> None:
    """Nothing could be chosen on a validation split that shares no class with training."""
    trained = dataset.class_sizes("train")
    validated = dataset.class_sizes("val")
    # A single image may well be of a class that training lacks.
    if not trained or validated.total() < 2 or trained.keys() & validated.keys():
        return
    reason = "its class is not among the training classes"
    dataset.skipped += [Skipped(item.path, reason) for item in dataset.split("val")]
    dataset.items = [item for item in dataset.items if item.split != "val"]
    dataset.warnings.append(
        "The validation split is left out, since it shares no class with the training split: "
        f"it has {shortlist(sorted(validated), 3)}, and training has {shortlist(sorted(trained), 3)}. "
        "Give both the same names."
    )
