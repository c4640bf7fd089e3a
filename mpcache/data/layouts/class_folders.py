"""Labels in the names of folders, with or without split folders above them, or in the names of files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePosixPath

from mpcache.config.inputs import LAST
from mpcache.data.containers import exists
from mpcache.data.dataset import SPLIT_NAMES, SPLITS, Dataset, Item, Skipped
from mpcache.data.listing import (
    CONTAINER_SUFFIX,
    SPLIT_WORDS,
    Listing,
    is_batch,
    split_mentioned,
    split_named,
    split_words,
)
from mpcache.errors import MpcacheError, shortlist

Folders = dict[str, list[str]]  # each image's folders, as far as they have not been accounted for
NAME_AND_NUMBER = re.compile(r"([^\W\d_][^\d]*?)[\s._(-]*\d+\)?")
CAMERA_PREFIXES = {"dsc", "dscn", "dscf", "pxl", "dji", "gopr", "p", "mvimg"}
CAPTURE_WORDS = CAMERA_PREFIXES | {"photo", "pic", "frame", "screenshot", "scan"}
FEWEST_IMAGES = 2  # of a class, on average


def read_class_folders(listing: Listing, depth: int | str | None = None, literally: bool = False) -> Dataset:
    """Read the classes at `depth`. An image that lies in no class folder gets an empty label.

    `literally` is how the first release read folders: the top level names the splits or the classes.
    """
    dataset = Dataset(listing.root, [], layout="class folders")
    folders = {path: path.split("/")[:-1] for path in listing.images}
    if not literally:
        _leave_wrappers(folders, bool(listing.containers))
    splits = _split_folders(dataset, folders, literally)
    by_split: dict[str, Folders] = defaultdict(dict)
    for path, above in folders.items():
        if splits and above and above[0] not in splits:
            dataset.skipped.append(Skipped(path, "not in a train, val or test folder"))
        elif splits and not above:
            dataset.skipped.append(unplaced(listing, path))
        else:
            by_split[splits[above.pop(0)] if splits else ""][path] = above
    trained: set[str] = set()
    for split in () if literally or depth else ("", *SPLITS):
        _leave_batches(by_split[split], split, trained)
        trained = trained or _tops(by_split[split].values())
    inner_splits = set(map(split_named, trained))
    if not splits and "" not in inner_splits and inner_splits > {"train"}:
        raise MpcacheError(f"{listing.root} holds several sets of splits, such as folds. Give one of them.")
    if not literally:
        dataset.warnings += _level_warnings([f for part in by_split.values() for f in part.values()], depth)
    split_of = {path: split for split, paths in by_split.items() for path in paths}
    dataset.items = [
        Item(path, _class_in(above, depth), split_of[path])
        for path, above in folders.items()
        if path in split_of
    ]
    if depth:
        dataset.layout += f" at depth {depth}"
    if splits:
        dataset.layout += f" in {shortlist(splits)}"
    return dataset


def unplaced(listing: Listing, path: str) -> Skipped:
    return Skipped(path, "not in a class folder" if exists(listing.root / path) else "a broken link")


def _tops(folders: Iterable[list[str]]) -> set[str]:
    return {above[0] for above in folders if above}


def _class_in(folders: list[str], depth: int | str | None) -> str:
    """A branch that ends above `depth` gives its deepest folder."""
    reached = folders if depth == LAST else folders[: int(depth or 1)]
    return CONTAINER_SUFFIX.sub("", reached[-1]) if reached else ""


def _leave_wrappers(folders: Folders, is_archive: bool) -> None:
    """Step into the one folder that holds everything, if it is an archive's or holds the splits."""
    tops = _tops(folders.values())
    while len(tops) == 1 and not split_named(tops.pop()):
        tops = _tops(above[1:] for above in folders.values())
        if not tops or not (is_archive or "train" in map(split_named, tops)):
            return
        for above in folders.values():
            del above[:1]


def _leave_batches(folders: Folders, split: str, classes: set[str]) -> None:
    """Step through levels such as batch_1/ and batch_2/, or the second in train/train/."""
    while tops := _tops(folders.values()):
        split_of = split_mentioned if len(tops) == 1 else split_named
        if tops & classes or not all(is_batch(top) or (split and split_of(top) == split) for top in tops):
            return
        for above in folders.values():
            del above[:1]


def _split_folders(dataset: Dataset, folders: Folders, literally: bool) -> dict[str, str]:
    """Map top folders to splits. Return {} if they are classes: `train` may be a kind of vehicle."""
    tops = _tops(folders.values())
    nested = _tops(above for above in folders.values() if len(above) > 1)
    named = {top: SPLIT_NAMES.get(top.lower(), "") if literally else split_named(top) for top in sorted(tops)}
    rests = {tuple(word for word in split_words(top) if word not in SPLIT_WORDS) for top in tops}
    if len(tops) > 1 and len(rests) == 1 and not literally:  # such as pets_train and pets_test
        named = {top: split_mentioned(top) for top in sorted(tops)}
    splits = {top: split for top, split in named.items() if split}
    others = sorted(tops - splits.keys())
    kinds = set(splits.values())
    if not splits:
        _refuse_unrecognised_splits(dataset, folders)
    if not nested & splits.keys():
        if ("train" in kinds and len(kinds) > 1) or not (others or literally):
            return splits
        # `test` may be a class, but `test_images` is none.
        if unlike := [top for top in splits if split_words(top) != [top.lower()] and not literally]:
            folders.update((path, []) for path, above in folders.items() if above and above[0] in unlike)
            dataset.warnings.append(
                f"{shortlist(unlike)} is named like a split, so it is not read as a class."
            )
        if classes := [top for top in splits if top not in unlike]:
            dataset.warnings.append(f"{shortlist(classes)} holds no class folders, so it is read as a class.")
        return {}
    if others and len(kinds) == 1:
        raise MpcacheError(
            f"{dataset.root}: is {shortlist(splits)} a split or a class? "
            f"It holds folders, but {shortlist(others)} lies beside it. "
            "Name the split folders train, val and test, or give a table."
        )
    return splits


def _refuse_unrecognised_splits(dataset: Dataset, folders: Folders) -> None:
    """Refuse folders such as mytrain/ and holdout/, which would otherwise become two classes."""
    inside = defaultdict(set)
    for top, *below in filter(None, folders.values()):
        inside[top].update(below[:1])
    shared = set.intersection(*inside.values()) if len(inside) > 1 else set()
    if len(shared) > 1 and any("train" in top.lower() for top in inside):
        raise MpcacheError(
            f"{dataset.root}: "
            f"the folders {shortlist(inside)} all hold the folders {shortlist(sorted(shared))}. "
            "If they are splits, name them train, val and test; or give a label table."
        )


def _level_warnings(folders: list[list[str]], depth: int | str | None) -> list[str]:
    branches = sorted(set(map(tuple, filter(None, folders))))
    if depth:
        places = defaultdict(set)
        for branch in branches:
            name = _class_in(list(branch), depth)
            places[name].add("/".join(branch if depth == LAST else branch[: int(depth)]))
        joined = [" and ".join(sorted(found)[:2]) for found in places.values() if len(found) > 1]
        return [f"Folders of the same name are read as one class: {shortlist(joined, 3)}."] if joined else []
    warnings = []
    tops = sorted(_tops(folders))
    # cat/images/ alone hides no level, but cat/images/ beside cat/masks/ may.
    are_batches = all(is_batch(name) for branch in branches for name in branch[1:])
    nested = [branch for branch in branches if len(branch) > 1]
    if nested and not (are_batches and len(branches) == len(tops)):
        deepest = {branch[-1] for branch in branches}
        warnings.append(
            f"The class folders hold more folders, such as {'/'.join(nested[0])}. "
            f"The outer ones are read as the {len(tops):,} classes: {shortlist(tops, 3)}. --class-depth last "
            f"would give {len(deepest):,}, a number takes that level, and --class-depth 1 keeps this one."
        )
    if doubtful := [top for top in tops if is_batch(top) and top[-1].isdigit()]:
        warnings.append(f"{shortlist(doubtful)} looks like a batch of images, but is read as a class.")
    return warnings


def with_labels_from_names(dataset: Dataset) -> Dataset | None:
    """Label the images by their names, or return None unless all the training images' names have a label."""
    items = [item._replace(label=_label_in(item.path)) for item in dataset.items]
    counts = Counter(item.label for item in items if item.split in ("", "train"))
    if "" in counts or not 2 <= len(counts) <= counts.total() / FEWEST_IMAGES:
        return None
    warning = (
        "There are no class folders, so the labels are taken from the file names: "
        f"{shortlist(sorted(counts))}. If those are not the classes, give a label table."
    )
    items = [item if item.label in counts else item._replace(label="") for item in items]
    return replace(
        dataset, items=items, layout="labels in the file names", warnings=[*dataset.warnings, warning]
    )


def _label_in(path: str) -> str:
    found = NAME_AND_NUMBER.fullmatch(PurePosixPath(path).stem)
    if not found or is_batch(found[1]) or split_named(found[1]):
        return ""
    return "" if CAPTURE_WORDS.issuperset(split_words(found[1])) else found[1]
