"""Listing the files of a folder or a container."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mpcache.data.containers import KINDS, is_container, open_container
from mpcache.data.dataset import MAX_IMAGES, Dataset
from mpcache.data.formats import has_image_suffix, starts_as_image
from mpcache.data.split_names import split_mentioned
from mpcache.errors import MpcacheError

SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"}
STRAY_IMAGES, STRAY_BESIDE_SHARDS = 10, 100  # such as the figures of a README
ARCHIVE = re.compile(r"\.(zip|tar|parquet|tar\.\w+|tgz|7z|rar)$", re.IGNORECASE)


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
        has_shards = any(
            split_mentioned(path) == "train" and not path.lower().endswith(".zip") for path in found
        )
        if len(listing.images) < (STRAY_BESIDE_SHARDS if has_shards else STRAY_IMAGES * (len(folders) <= 1)):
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
    return sorted(archives - holders - {above.as_posix() for one in holders for above in Path(one).parents})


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
    path, prefix = root / container, f"{container}/" if container else ""
    is_parquet = path.suffix.lower() == ".parquet"
    for name in open_container(path).names():
        if not any(map(_is_hidden, name.split("/"))):
            yield prefix + name, is_parquet or has_image_suffix(name)
