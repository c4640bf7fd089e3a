"""The table of images or texts that every kind of source is read into."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from mpcache.data.containers import is_folder, resolved
from mpcache.data.images.samples import FileReader, MemoryReader, SampleReader, content_hash
from mpcache.errors import MpcacheError
from mpcache.tasks import CLASSIFICATION, Task
from mpcache.tasks.task import Metrics

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
MAX_CLASSES = 100_000
MAX_IMAGES = 20_000_000
OUTDATED = -1  # in place of a number of look-alikes: the image has changed since they were searched for
EXCERPT = 300  # characters
Text = tuple[str, ...]  # one text, or a pair


class Item(NamedTuple):
    path: str  # from the dataset's root, with forward slashes; or absolute
    label: str  # the task defines how this text encodes classes or numbers; empty if there is none
    split: str  # empty where the source names none
    group: str = ""
    auto_split: bool = False  # mpcache chose the split, by holding out a validation split
    content: bytes = b""  # a 16-byte hash of the file
    stamp: int = 0  # hash of the file's size, times and inode; if it is unchanged, so is `content`
    lookalike: int = 0  # a number from 1 on that look-alikes share; 0 before the search, or OUTDATED
    batch: int = 0  # from 1 on, if its label came in a table from `suggest`
    is_chosen: bool = False  # `suggest` did not pick it at random, so it is no fair sample

    @property
    def given_split(self) -> str:
        """The split before a validation split was held out."""
        return "train" if self.auto_split or not self.split else self.split

    def without_label(self) -> "Item":
        """The same image in a pool. One that is meant for the test split stays so."""
        return self._replace(label="", split="test" if self.split == "test" else "", batch=0, is_chosen=False)


class Skipped(NamedTuple):
    path: str
    reason: str


class Unlabelled(Skipped):
    """An image of the pool. It counts as skipped everywhere but in a cache that keeps the pool."""


@dataclass
class Dataset:
    noun: ClassVar[str] = "images"  # what messages call its items

    root: Path
    items: list[Item]
    skipped: list[Skipped] = field(default_factory=list)
    task: Task = CLASSIFICATION
    quantities: list[str] = field(default_factory=list)  # the names of a regression's targets
    memory: MemoryReader | None = None  # holds the images if they are not files; `root` is then only a name
    finds_groups: bool = True  # False with --group-column none
    false_guesses: Sequence[str] = ()  # the sources of groups that look-alikes have shown to be no subjects
    pool: list[Item] = field(default_factory=list)  # images without a label, beside `items` that have one
    # A cache's table stores none of these.
    reading: str = ""  # the layout that was taken; a cache records it, so that it is updated as it was made
    deep: list[str] = field(default_factory=list)  # the paths of the images that may need a window
    layout: str = ""  # how the source was read, in words
    warnings: list[str] = field(default_factory=list)  # about that reading, and about the images

    @property
    def classes(self) -> list[str]:
        """The sorted labels of all splits together, so that a class has the same index in every split."""
        if not self.task.has_classes:
            return self.quantities
        labels = {item.label for item in self.items} - {""}
        return sorted_labels(name for label in labels for name in self.task.names_in(label))

    @property
    def is_unlabelled(self) -> bool:
        return bool(self.items) and not self.items[0].label

    @property
    def is_partly_labelled(self) -> bool:
        """A pool stays one when `suggest` has had all of it labelled."""
        return bool(self.pool) or any(item.batch for item in self.items)

    @property
    def labelled(self) -> list[Item]:
        return [] if self.is_unlabelled else self.items

    @property
    def unlabelled(self) -> list[Item]:
        return self.items if self.is_unlabelled else self.pool

    @property
    def everything(self) -> list[Item]:
        return self.items + self.pool if self.pool else self.items

    def with_everything(self, items: list[Item]) -> Self:
        """Part these into the labelled ones and the pool. If none has a label, they are the `items`."""
        labelled = [item for item in items if item.label]
        pool = [item for item in items if not item.label] if labelled else []
        return replace(self, items=labelled or items, pool=pool)

    def with_pool_kept(self) -> Self:
        labelled = {item.path for item in self.items}
        pool = {item.path: item for item in self.pool if item.path not in labelled}
        skipped = [skip for skip in self.skipped if not isinstance(skip, Unlabelled)]
        return replace(self, pool=list(pool.values()), skipped=skipped)

    @property
    def needs_lookalikes(self) -> bool:
        is_searchable = self.finds_groups and not self.is_unlabelled
        return is_searchable and any(item.lookalike <= 0 for item in self.items)

    @property
    def reader(self) -> SampleReader:
        return self.memory or FileReader(self.root)

    def located(self, root: Path | None = None, memory: MemoryReader | None = None) -> Self:
        """The same samples, in the folder that they have moved to, or in the memory of this process."""
        if root and not is_folder(root):
            raise MpcacheError(f"--root {root} is not a folder.")
        if self.memory and memory:
            column = self.memory.image_column or memory.image_column
            return replace(self, memory=MemoryReader(memory.parts, column))
        return replace(self, root=resolved(root)) if root else self

    def with_default_split(self, split: str) -> Self:
        items = [item if item.split else item._replace(split=split) for item in self.items]
        pool = [item._replace(split=item.split or split).without_label() for item in self.pool]
        return replace(self, items=items, pool=pool)

    def split(self, name: str) -> list[Item]:
        return [item for item in self.items if item.split == name]

    def class_sizes(self, split: str | None = None) -> Counter[str]:
        labels = Counter(item.label for item in (self.split(split) if split else self.items))
        sizes: Counter[str] = Counter()
        for label, count in labels.items():
            sizes.update(dict.fromkeys(self.task.names_in(label), count))
        return sizes

    def plain_label(self, label: str) -> str | list[str] | dict[str, float]:
        """A class's name, a list of labels, or values by their names: the forms that `predict` gives."""
        if self.task.has_classes:
            return label if self.task.has_one_label else self.task.names_in(label)
        return dict(zip(self.quantities, json.loads(label), strict=True))

    def benchmark_metrics(self, items: list[Item], outcomes: np.ndarray, classes: list[str]) -> Metrics:
        """The metrics that a benchmark has beside those of its task. `classes` are the model's."""
        return {}

    def excerpt(self, item: Item) -> str | None:
        """What a report quotes of an item that is no image."""
        return None

    def targets(self, items: list[Item]) -> np.ndarray:
        return self.task.encode([item.label for item in items], self.classes)

    @property
    def split_sizes(self) -> dict[str, int]:
        sizes = Counter(item.split for item in self.items)
        return {split: sizes[split] for split in SPLITS if sizes[split]}


AnyDataset = TypeVar("AnyDataset", bound=Dataset)


def joined(parts: list[AnyDataset], layout: str) -> AnyDataset:
    """Join the parts of one source. Beside images that have a split, the others are for training."""
    first = parts[0]
    items = [item for part in parts for item in part.items]
    if any(part.quantities != first.quantities for part in parts if part.items):
        raise MpcacheError(f"The files in {first.root} have different columns of targets.")
    skipped = [skip for part in parts for skip in part.skipped]
    pool = [item for part in parts for item in part.pool]
    dataset = replace(first, items=items, skipped=skipped, pool=pool, layout=layout, warnings=[])
    return dataset.with_default_split("train") if any(item.split for item in items) else dataset


def short_hashes(contents: Iterable[bytes]) -> np.ndarray:
    """Shorten content hashes to 8 bytes, the form in which a run records its training images."""
    return np.frombuffer(b"".join(content[:8] for content in contents), "<u8")


def among_hashes(items: list[Item], hashes: np.ndarray) -> list[Item]:
    """Those of the images whose short hash is one of these."""
    hashed = [item for item in items if item.content]
    return list(compress(hashed, np.isin(short_hashes(item.content for item in hashed), hashes)))


def sorted_labels(labels: Iterable[str]) -> list[str]:
    """Sorted as text, or by value where all are whole numbers, so that label `10` has index 10."""
    names = sorted(set(labels))
    if all(name.isdecimal() and len(name) < 19 for name in names):
        names.sort(key=int)
    return names


Measure = Callable[[list[Item], np.ndarray, list[str]], Metrics]  # from items, their outcomes and the classes


@dataclass
class TextDataset(Dataset):
    noun: ClassVar[str] = "texts"

    texts: dict[str, Text] = field(default_factory=dict)  # by the items' paths
    columns: tuple[str, ...] = ()  # the names of a text's one or two parts
    measure: Measure | None = None  # a benchmark's own metric

    def benchmark_metrics(self, items: list[Item], outcomes: np.ndarray, classes: list[str]) -> Metrics:
        return self.measure(items, outcomes, classes) if self.measure else {}

    def excerpt(self, item: Item) -> str:
        parts = (" ".join(part.split()) for part in self.texts[item.path])
        return " | ".join(part if len(part) <= EXCERPT else f"{part[:EXCERPT]}…" for part in parts)


def text_hash(text: Text) -> bytes:
    return content_hash("\0".join(text).encode())


def valid_text(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes. It becomes a question mark."""
    return text.encode(errors="replace").decode().strip()
