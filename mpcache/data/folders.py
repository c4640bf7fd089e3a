"""Class folders, with or without split folders above them."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mpcache.data.dataset import MAX_IMAGES, SPLIT_NAMES, Dataset, Item, Skipped
from mpcache.data.formats import has_image_suffix, starts_as_image
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log

SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__"}


def find_images(folder: Path, prefix: str = "", ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """The images below a folder, as sorted relative paths. Follows links, but not in circles."""
    real = folder.resolve()
    if real in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
            continue
        # For a link that cannot be followed, os.path returns False, but the entry's own methods raise.
        is_link = entry.is_symlink()
        if os.path.isdir(entry) if is_link else entry.is_dir():
            if not entry.name.lower().endswith(".zarr"):  # a cache kept among its images
                yield from find_images(folder / entry.name, f"{prefix}{entry.name}/", (*ancestors, real))
        elif has_image_suffix(entry.name) or (
            starts_as_image(folder / entry.name) if os.path.isfile(entry) else is_link
        ):
            # A broken link may have been a whole class, so it is passed on to be reported.
            yield prefix + entry.name


def read_folders(root: Path) -> Dataset:
    paths = []
    for path in find_images(root):
        paths.append(path)
        if len(paths) > MAX_IMAGES:
            raise MpcacheError(f"{root} holds more than {MAX_IMAGES:,} images, the limit. Use a subset.")
    splits = _split_folders(root, paths)
    dataset = Dataset(root, [])
    for path in paths:
        folders = path.split("/")[:-1]
        split = ""
        if splits and folders:
            if folders[0] not in splits:
                dataset.skipped.append(Skipped(path, "not in a train, val or test folder"))
                continue
            split = splits[folders.pop(0)]
        if folders:
            dataset.items.append(Item(path, folders[0], split))
        else:
            reason = "not in a class folder" if (root / path).exists() else "a broken link"
            dataset.skipped.append(Skipped(path, reason))
    if not dataset.items:
        raise MpcacheError(
            f"{root} has no class folders with images. Put each class's images in a folder of its own, "
            "such as cat/1.jpg or train/cat/1.jpg, or give a label table in place of the folder."
        )
    return dataset


def _split_folders(root: Path, paths: list[str]) -> dict[str, str]:
    """Map top folders to splits. Return {} if they are classes: `train` may be a kind of vehicle."""
    tops = {path.partition("/")[0] for path in paths if "/" in path}
    nested = {path.partition("/")[0] for path in paths if path.count("/") > 1}
    splits = {top: SPLIT_NAMES[top.lower()] for top in sorted(tops) if top.lower() in SPLIT_NAMES}
    others = sorted(tops - splits.keys())
    kinds = set(splits.values())
    if not splits:
        _refuse_unrecognised_splits(root, paths)
    if not nested & splits.keys():
        if "train" in kinds and len(kinds) > 1:
            raise MpcacheError(
                f"{root} has the split folders {some_of(splits)}, but no class folders inside them. "
                "Add class folders, or give a label table in place of the folder."
            )
        if splits:
            log.warning("%s: %s holds no class folders, so it is read as a class.", root, some_of(splits))
        return {}
    if others and len(kinds) == 1:
        raise MpcacheError(
            f"{root}: is {some_of(splits)} a split or a class? It holds folders, but {some_of(others)} "
            "lies beside it. Name the split folders train, val and test, or give a label table."
        )
    return splits


def _refuse_unrecognised_splits(root: Path, paths: list[str]) -> None:
    """Refuse folders such as training_set/ and test_set/, which would otherwise become two classes."""
    inside = defaultdict(set)
    for path in paths:
        top, *below = path.split("/")
        if below:
            inside[top].add(below[0] if len(below) > 1 else "")
    if len(inside) < 2 or len(shared := set.intersection(*inside.values()) - {""}) < 2:
        return
    finding = f"{root}: the folders {some_of(inside)} all hold the folders {some_of(sorted(shared))}"
    if any("train" in top.lower() for top in inside):
        raise MpcacheError(
            f"{finding}. If they are splits, name them train, val and test; or give a label table."
        )
    log.warning("%s. The outer ones are read as the classes.", finding)
