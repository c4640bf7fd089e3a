"""Telling from its name whether a folder, a file or a sheet is a split, a batch of images, or neither."""

import re

from mpcache.data.containers import ANY_SUFFIX
from mpcache.data.dataset import SPLIT_NAMES

SPLIT_WORDS = SPLIT_NAMES | {"eval": "val", "evaluation": "val"}
IMAGE_WORDS = {
    "image",
    "images",
    "img",
    "imgs",
    "photos",
    "pictures",
    "jpeg",
    "jpg",
    "png",
    "data",
    "dataset",
}
BATCH_WORDS = {"batch", "part", "shard", "chunk", "fold", "folder", "upload", "export"}
OTHER_WORDS = {
    "set",
    "split",
    "seg",
    "all",
    "raw",
    "files",
    "masks",
    "labels",
    "unlabeled",
    "unlabelled",
    "v",
}
PLAIN_WORDS = IMAGE_WORDS | BATCH_WORDS | OTHER_WORDS
CONTAINER_SUFFIX = re.compile(f"({ANY_SUFFIX})$", re.IGNORECASE)


def words_of(name: str) -> list[str]:
    """Split a name such as trainImages_2.zip into its words, without the numbers."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", CONTAINER_SUFFIX.sub("", name))
    words = re.findall(r"[^\W\d_]+", name.lower())
    return [word[:-3] if word.endswith("set") and word[:-3] in SPLIT_WORDS else word for word in words]


def split_mentioned(name: str) -> str:
    """Return the one split that a name such as cats-train-0001 mentions, or else no text."""
    splits = {SPLIT_WORDS[word] for word in words_of(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else ""


def split_named(folder: str) -> str:
    """Return the split of a name that says no more, such as train_images. A train_station is none."""
    return split_mentioned(folder) if set(words_of(folder)) <= SPLIT_WORDS.keys() | PLAIN_WORDS else ""


def split_of_path(path: str) -> str:
    """Return the split that a table's or a shard's own name gives, or else the nearest of its folders."""
    *folders, name = path.split("/")
    return split_mentioned(name) or next(filter(None, map(split_named, reversed(folders))), "")


def is_batch(folder: str) -> bool:
    """Whether a name such as images, batch_2 or scans_part_1 says nothing about what its images show."""
    words = set(words_of(folder))
    is_numbered = bool(words & BATCH_WORDS) and folder[-1:].isdigit() and words_of(folder)[-1] in BATCH_WORDS
    is_shard = bool(CONTAINER_SUFFIX.search(folder)) and bool(re.search(r"(^|[-_])\d{3}", folder))
    return (bool(words) and words <= PLAIN_WORDS) or is_numbered or is_shard
