"""The label tables that lie among the images, such as train.csv, or a metadata.csv for each split."""

import posixpath
from dataclasses import replace
from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data.containers import exists, read_bytes
from mpcache.data.dataset import Dataset, Item, joined
from mpcache.data.formats import has_image_suffix
from mpcache.data.listing import SPLIT_WORDS, Listing, split_named, split_of_path, split_words
from mpcache.data.tables.annotations import COCO, CVAT, Annotation
from mpcache.data.tables.columns import MissingColumnError, NoLabelTableError
from mpcache.data.tables.datasets import read_table
from mpcache.data.tables.reading import SUFFIXES, RepeatedNameError
from mpcache.errors import MpcacheError, shortlist

TABLES = SUFFIXES
LISTS = (".txt",)
LABEL_WORDS = {
    "label",
    "labels",
    "metadata",
    "annotation",
    "annotations",
    "classes",
    "truth",
    "groundtruth",
    "trainval",
}
# Tables of made-up or predicted labels.
GUESS_WORDS = {"submission", "prediction", "predictions", "predicted", "preds", "results"}
DEEPEST_FOLDER = 2
MOST_OTHER_FILES = 20


class FoundTables:
    """Reads the tables that have labels for the listed images. `faults` says why likely ones have none."""

    def __init__(
        self, listing: Listing, config: SourceConfig, suffixes: tuple[str, ...], annotations: list[Annotation]
    ) -> None:
        self._listing = listing
        self._config = config
        self.faults: list[MpcacheError] = []
        annotated = {annotation.path for annotation in annotations}
        files = [
            path
            for path in listing.others
            if path.lower().endswith(suffixes)
            and path.count("/") <= DEEPEST_FOLDER
            and not _words(path) & GUESS_WORDS
            and path not in annotated
        ]
        usual = [path for path in files if _words(path) & LABEL_WORDS or _words(path) & SPLIT_WORDS.keys()]
        others = [path for path in files if path not in usual] if len(files) <= MOST_OTHER_FILES else []
        of_tools = [path for path, kind, _ in annotations if kind in (CVAT, COCO) and suffixes == TABLES]
        self._parts = (
            self._read(usual, is_usual=True)
            or self._read(of_tools, is_usual=True)
            or self._read(others, is_usual=False)
        )
        for fault in self.faults if self._parts else ():  # the other tables alone would be half a dataset
            if not isinstance(fault, NoLabelTableError):
                raise fault

    def dataset(self) -> Dataset | None:
        """Join the tables. They may repeat an image, but not contradict each other."""
        if not self._parts:
            return None
        listed: dict[str, tuple[str, Item]] = {}
        parts = []
        for name, part in sorted(self._parts.items(), key=lambda one: not one[1].items[0].split):
            for item in (item for item in part.items if item.path in listed):
                other, earlier = listed[item.path]
                if item.label != earlier.label or item.split not in ("", earlier.split):
                    raise MpcacheError(
                        f"In {self._listing.root}, {other} and {name} disagree about {item.path}. Give the "
                        "right table as the source, or move the other away."
                    )
            parts.append(replace(part, items=[item for item in part.items if item.path not in listed]))
            listed |= {item.path: (name, item) for item in parts[-1].items}
        return joined(parts, f"the label table{'s' * (len(parts) > 1)} {shortlist(self._parts)}")

    def _read(self, names: list[str], is_usual: bool) -> dict[str, Dataset]:
        """A table with an unusual name counts only if it has no fault, and lists half of the images."""
        root = self._listing.root
        parts = {}
        for name in names:
            table = root / name
            try:
                part = read_table(table, root, self._config, start=posixpath.dirname(name))
            except MpcacheError as error:
                lacks_only_labels = (
                    isinstance(error, MissingColumnError) and error.role == "label" and error.unused
                )
                is_faulty = not isinstance(error, NoLabelTableError)
                if lacks_only_labels or (is_usual and is_faulty) or _repeats_an_image(error):
                    self.faults.append(error)
                continue
            if not any(exists(root / item.path) for item in part.items):
                if has_image_suffix(example := part.items[0].path):
                    self.faults.append(
                        NoLabelTableError(f"The images of {table}, such as {example}, are not there.")
                    )
                continue
            is_whole = 2 * len(part.items) >= len(self._listing.images)
            if is_usual or (is_whole and not _holds_predictions(table)):
                parts[name] = replace(part, items=_with_splits(part.items, split_of_path(name)))
        return parts


def _repeats_an_image(error: MpcacheError) -> bool:
    return isinstance(error, RepeatedNameError) and has_image_suffix(error.name)


def _words(path: str) -> set[str]:
    return set(split_words(posixpath.basename(path)))


def _holds_predictions(table: Path) -> bool:
    return b"confidence" in read_bytes(table)[:1000]


def _with_splits(items: list[Item], of_table: str) -> list[Item]:
    """A split column counts first, then the table's name, and then split folders that hold all its images."""
    if items[0].split:
        return items
    splits = [
        of_table or next(filter(None, map(split_named, item.path.split("/")[:-1])), "") for item in items
    ]
    if not all(splits) or (not of_table and "train" not in splits):
        return items
    return [item._replace(split=split) for item, split in zip(items, splits, strict=True)]
