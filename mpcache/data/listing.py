"""Listing the files of a folder or a container, and telling which names stand for splits."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mpcache.data.containers import ANY_SUFFIX, KINDS, is_container, open_container
from mpcache.data.dataset import MAX_IMAGES, SPLIT_NAMES, Dataset
from mpcache.data.formats import has_image_suffix, starts_as_image
from mpcache.errors import MpcacheError

UNPACK = "Unpack it first."
AS_FILES = "Save its images as files, or as Parquet or tar shards."
AS_CSV = "Save it as CSV."
UNSUPPORTED_FORMATS = {
    (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"): (
        "a compressed tar file, which cannot be read from the middle",
        "Decompress it to a plain .tar file, or unpack it.",
    ),
    (".gz", ".bz2", ".xz", ".zst"): ("a compressed file", UNPACK),
    (".7z",): ("a 7-Zip archive", UNPACK),
    (".rar",): ("a RAR archive", UNPACK),
    (".arrow", ".feather"): ("an Arrow file", "Save it as Parquet, such as with `to_parquet`."),
    (".tfrecord", ".tfrecords", ".tfrec"): ("a TFRecord file", AS_FILES),
    (".mdb", ".lmdb"): ("an LMDB database", AS_FILES),
    (".rec",): ("a RecordIO file", AS_FILES),
    (".npy", ".npz"): ("a NumPy file", AS_FILES),
    (".pkl", ".pickle", ".pt", ".pth"): ("a pickle, which could run code", AS_FILES),
    (".mat",): ("a MATLAB file", AS_FILES),
    (".nii",): ("a NIfTI volume", AS_FILES),
    (".mp4", ".mov", ".avi", ".mkv"): ("a video", "Save its frames as images."),
    (".db", ".sqlite", ".sqlite3"): ("an SQLite database", AS_CSV),
    (".numbers",): ("a Numbers spreadsheet", AS_CSV),
}
SPLIT_WORDS = SPLIT_NAMES | {"eval": "val", "evaluation": "val"}
IMAGE_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "jpeg", "jpg", "png"}
DATASET_WORDS = {"data", "dataset", "set", "split", "all", "raw", "files", "v"}
ANNOTATION_WORDS = {"seg", "masks", "labels", "unlabeled", "unlabelled"}
BATCH_WORDS = {"batch", "part", "shard", "chunk", "fold", "folder", "upload", "export"}
PLAIN_WORDS = IMAGE_WORDS | DATASET_WORDS | ANNOTATION_WORDS | BATCH_WORDS  # which name no class
CONTAINER_SUFFIX = re.compile(f"({ANY_SUFFIX})$", re.IGNORECASE)
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"}
STRAY_IMAGES = 10
STRAY_BESIDE_SHARDS = 100  # such as the figures of a README
ARCHIVE = re.compile(r"\.(zip|tar|parquet|tar\.\w+|tgz|7z|rar)$", re.IGNORECASE)


def split_words(name: str) -> list[str]:
    """Split a name such as trainImages_2.zip into its words, without the numbers."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", CONTAINER_SUFFIX.sub("", name))
    words = re.findall(r"[^\W\d_]+", name.lower())
    return [word[:-3] if word.endswith("set") and word[:-3] in SPLIT_WORDS else word for word in words]


def split_mentioned(name: str) -> str:
    """Return the one split that a name such as cats-train-0001 mentions, or else no text."""
    splits = {SPLIT_WORDS[word] for word in split_words(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else ""


def split_named(folder: str) -> str:
    """Return the split of a name that says no more, such as train_images. A train_station is none."""
    return split_mentioned(folder) if set(split_words(folder)) <= SPLIT_WORDS.keys() | PLAIN_WORDS else ""


def split_of_path(path: str) -> str:
    """Return the split that a table's or a shard's own name gives, or else the nearest of its folders."""
    *folders, name = path.split("/")
    return split_mentioned(name) or next(filter(None, map(split_named, reversed(folders))), "")


def is_batch(folder: str) -> bool:
    """Whether a name such as images, batch_2 or scans_part_1 says nothing about what its images show."""
    words = split_words(folder)
    if words and (PLAIN_WORDS.issuperset(words) or (words[-1] in BATCH_WORDS and folder[-1].isdigit())):
        return True
    return bool(CONTAINER_SUFFIX.search(folder) and re.search(r"(^|[-_])\d{3}", folder))  # a numbered shard


class Listing(NamedTuple):
    """Paths from `root`, with forward slashes."""

    root: Path
    images: list[str]
    others: list[str]
    containers: list[str]  # those that were entered; "" is the root itself


def list_files(root: Path) -> Listing:
    """List a folder in sorted order. Its containers count as folders if it has hardly any images."""
    listing = Listing(root, [], [], [""] if is_container(root) else [])
    if not listing.containers:
        _add(listing, _walk(root))
        folders = {path.rpartition("/")[0] for path in listing.images[:STRAY_IMAGES]}
        found = [path for path in listing.others if Path(path).suffix.lower() in KINDS]
        shards = [path for path in found if not path.lower().endswith(".zip")]
        stray = STRAY_IMAGES if len(folders) <= 1 else 0
        if len(listing.images) < (STRAY_BESIDE_SHARDS if "train" in map(split_mentioned, shards) else stray):
            listing.containers.extend(found)
    loose = len(listing.images)
    for container in listing.containers:
        _add(listing, _members(root, container))
    if len(listing.images) > 2 * loose or not loose:
        return listing._replace(images=listing.images[loose:])
    return listing._replace(images=listing.images[:loose], containers=[])  # they were unpacked here


def find_images(root: Path) -> list[str]:
    return list_files(root).images


def unread_archives(listing: Listing, dataset: Dataset) -> list[str]:
    """List the unread archives that lie beside shards, or are named after a split that the dataset lacks."""
    archives = {path for path in listing.others if ARCHIVE.search(path) and path not in dataset.layout}
    if not listing.containers:
        return sorted(path for path in archives if split_mentioned(path) not in ("", *dataset.split_sizes))
    holders = {path.rpartition("/")[0] for path in (*(i.path for i in dataset.items), *dict(dataset.skipped))}
    return sorted(archives - holders - {above.as_posix() for path in holders for above in Path(path).parents})


def packed_images(listing: Listing) -> list[str]:
    """List the archives among loose images that hold other images, such as a class that was never unpacked.

    One that is named after a split is left to `unread_archives`, since it often has no labels.
    """
    archives = [path for path in listing.others if path.lower().endswith((".zip", ".tar"))]
    archives = [path for path in archives if not split_mentioned(path)]
    if listing.containers or not archives:
        return []
    loose = {tuple(path.split("/")[-2:]) for path in listing.images}

    def is_unpacked(member: Path) -> bool:
        folders = (member.parent.name, member.parent.stem, member.parent.parent.name)
        return any((folder, member.name) in loose for folder in folders)

    packed = []
    for archive in archives:
        with suppress(MpcacheError, OSError):  # a damaged one may hold anything
            members = [Path(path) for path, is_image in _members(listing.root, archive) if is_image]
            if 2 * sum(map(is_unpacked, members)) < len(members):
                packed.append(archive)
    return packed


def _add(listing: Listing, files: Iterator[tuple[str, bool]]) -> None:
    for path, is_image in files:
        (listing.images if is_image else listing.others).append(path)
        if len(listing.images) > MAX_IMAGES:
            raise MpcacheError(
                f"{listing.root} holds more than {MAX_IMAGES:,} images, the limit. Use a subset."
            )


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in SYSTEM_FOLDERS


def _walk(folder: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[str, bool]]:
    """Yield each file, and whether it is an image. Follows links, but not in circles."""
    real = folder.resolve()
    if real in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if _is_hidden(entry.name):
            continue
        # For a link that cannot be followed, os.path returns False, but the entry's own methods raise.
        is_link = entry.is_symlink()
        if os.path.isdir(entry) if is_link else entry.is_dir():
            if not entry.name.lower().endswith(".zarr"):  # a cache kept among its images
                yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", (*ancestors, real))
        elif has_image_suffix(entry.name):
            yield prefix + entry.name, True
        elif os.path.isfile(entry):
            yield prefix + entry.name, starts_as_image(folder / entry.name)
        elif is_link:  # a broken link may have been a whole class, so it is passed on to be reported
            yield prefix + entry.name, True


def _members(root: Path, container: str) -> Iterator[tuple[str, bool]]:
    """A name that climbs out with `..` counts as hidden."""
    path = root / container
    prefix = f"{container}/" if container else ""
    is_parquet = path.suffix.lower() == ".parquet"
    for name in open_container(path).members:
        if not any(map(_is_hidden, name.split("/"))):
            yield prefix + name, is_parquet or has_image_suffix(name)


def refuse_unsupported(path: Path) -> None:
    """Refuse a format that mpcache cannot read, and name a way to one that it can."""
    name = path.name.lower().partition("-0")[0] if ".tfrecord-" in path.name else path.name.lower()
    for suffixes, (kind, remedy) in UNSUPPORTED_FORMATS.items():
        if name.endswith(suffixes) and not path.is_dir():
            raise MpcacheError(f"{path} is {kind}. mpcache does not read that format. {remedy}")
