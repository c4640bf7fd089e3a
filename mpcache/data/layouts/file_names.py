"""Labels in the files' names, such as cat.12.jpg or great_dane_7.jpg."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import PurePosixPath

from mpcache.data.dataset import Dataset
from mpcache.data.split_names import is_batch, split_named, words_of
from mpcache.errors import some_of

NAME_AND_NUMBER = re.compile(r"([^\W\d_][^\d]*?)[\s._(-]*\d+\)?")
CAMERAS = {
    "dsc",
    "dscn",
    "dscf",
    "pxl",
    "dji",
    "gopr",
    "p",
    "photo",
    "pic",
    "frame",
    "screenshot",
    "scan",
    "mvimg",
}
FEWEST_IMAGES = 2  # of a class, on average


def with_labels_from_names(dataset: Dataset) -> Dataset | None:
    """Label the images by their names, or return None unless all the training images' names have a label."""
    items = [item._replace(label=_label_in(item.path)) for item in dataset.items]
    counts = Counter(item.label for item in items if item.split in ("", "train"))
    if "" in counts or not 2 <= len(counts) <= counts.total() / FEWEST_IMAGES:
        return None
    warning = (
        f"There are no class folders, so the labels are taken from the file names: "
        f"{some_of(sorted(counts))}. If those are not the classes, give a label table."
    )
    items = [item if item.label in counts else item._replace(label="") for item in items]
    return replace(
        dataset, items=items, layout="labels in the file names", warnings=[*dataset.warnings, warning]
    )


def _label_in(path: str) -> str:
    found = NAME_AND_NUMBER.fullmatch(PurePosixPath(path).stem)
    if not found or is_batch(found[1]) or split_named(found[1]) or set(words_of(found[1])) <= CAMERAS:
        return ""
    return found[1]
