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
LABEL_WORDS = {"label", "labels", "metadata", "annotation", "annotations", "classes", "truth", "groundtruth"}
USUAL_WORDS = {*LABEL_WORDS, *SPLIT_WORDS, "trainval"}
# Tables of made-up or predicted labels.
GUESS_WORDS = {"submission", "prediction", "predictions", "predicted", "preds", "results"}
DEEPEST_FOLDER = 2
MOST_OTHER_FILES = 20


def read_found_tables(
    listing: Listing, config: SourceConfig, suffixes: tuple[str, ...], annotations: list[Annotation]
) -> tuple[Dataset | None, list[MpcacheError]]:
    """Read the tables that have labels for the listed images. Also return why likely ones have none."""
    annotated = {annotation.path for annotation in annotations}
    files = [
        path
        for path in listing.others
        if path.lower().endswith(suffixes)
        and path.count("/") <= DEEPEST_FOLDER
        and not _words(path) & GUESS_WORDS
        and path not in annotated
    ]
    usual = [path for path in files if _words(path) & USUAL_WORDS]
    others = [path for path in files if path not in usual] if len(files) <= MOST_OTHER_FILES else []
    of_tools = [path for path, kind, _ in annotations if kind in (CVAT, COCO) and suffixes == TABLES]
    faults: list[MpcacheError] = []
    for names, is_usual in ((usual, True), (of_tools, True), (others, False)):
        if tables := _read_tables(listing, config, names, is_usual, faults):
            if serious := [fault for fault in faults if not isinstance(fault, NoLabelTableError)]:
                raise serious[0]  # the other tables alone would be half a dataset
            return _joined_tables(listing.root, tables), faults
    return None, faults


def _read_tables(
    listing: Listing, config: SourceConfig, names: list[str], is_usual: bool, faults: list[MpcacheError]
) -> dict[str, Dataset]:
    """A table with an unusual name counts only if it has no fault, and lists half of the images."""
    root = listing.root
    tables = {}
    for name in names:
        table = root / name
        try:
            part = read_table(table, root, config, start=posixpath.dirname(name))
        except MpcacheError as error:
            lacks_labels = isinstance(error, MissingColumnError) and error.role == "label" and error.unused
            repeats_an_image = isinstance(error, RepeatedNameError) and has_image_suffix(error.name)
            if lacks_labels or repeats_an_image or (is_usual and not isinstance(error, NoLabelTableError)):
                faults.append(error)
            continue
        if not any(exists(root / item.path) for item in part.items):
            example = part.items[0].path
            if has_image_suffix(example):
                faults.append(NoLabelTableError(f"The images of {table}, such as {example}, are not there."))
            continue
        is_whole = 2 * len(part.items) >= len(listing.images)
        if is_usual or (is_whole and not _holds_predictions(table)):
            tables[name] = replace(part, items=_with_splits(part.items, split_of_path(name)))
    return tables


def _joined_tables(root: Path, tables: dict[str, Dataset]) -> Dataset:
    """Tables may repeat an image, but not contradict each other. Those with splits come first."""
    listed: dict[str, tuple[str, Item]] = {}
    parts = []
    for name in sorted(tables, key=lambda name: not tables[name].items[0].split):
        part = tables[name]
        for item in part.items:
            other, earlier = listed.get(item.path, (name, item))
            if item.label != earlier.label or item.split not in ("", earlier.split):
                raise MpcacheError(
                    f"In {root}, {other} and {name} disagree about {item.path}. Give the "
                    "right table as the source, or move the other away."
                )
        parts.append(replace(part, items=[item for item in part.items if item.path not in listed]))
        listed |= {item.path: (name, item) for item in parts[-1].items}
    return joined(parts, f"the label {'tables' if len(parts) > 1 else 'table'} {shortlist(tables)}")


def _words(path: str) -> set[str]:
    return set(split_words(posixpath.basename(path)))


def _holds_predictions(table: Path) -> bool:
    return b"confidence" in read_bytes(table)[:1000]


def _with_splits(items: list[Item], of_table: str) -> list[Item]:
    """A split column counts first, then the table's name, and then split folders that hold all its images."""
    if items[0].split:
        return items
    folders = (item.path.split("/")[:-1] for item in items)
    splits = [of_table or next(filter(None, map(split_named, above)), "") for above in folders]
    if not all(splits) or (not of_table and "train" not in splits):
        return items
    return [item._replace(split=split) for item, split in zip(items, splits, strict=True)]
