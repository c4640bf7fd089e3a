"""Related images: those of one subject, copies of one picture, and look-alikes.

They stay on one side wherever images are held out, and count as one draw in every interval. An Item's `group`
comes from its source, and its `lookalike` from the features: see metrics/lookalikes.py.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from mpcache.data.dataset import Dataset, Item
from mpcache.specs import Json

# A group that mpcache has guessed starts with one of these and a colon.
COLUMN = "column"
DICOM = "DICOM"
FOLDERS = "folders"
FILE_NAMES = "file names"
GUESSES = (COLUMN, DICOM, FOLDERS, FILE_NAMES)
LOOKALIKES = "look-alikes"
# The largest part of a class that a guessed group may hold. A few large folders are kinds, and not subjects.
LARGEST_ID = 0.6
LARGEST_FOLDER = 1 / 3
CHANGES = (
    "aug|augmented|augmentation|copy|orig|original|[hv]?flip(ped)?(_?(lr|ud|h|v))?|mirror(ed)?|"
    "rot|rotated?|rotation|crop(ped)?|zoom(ed)?|shift(ed)?|blur(red)?|nois[ey]|bright(ness)?|contrast"
)
MARK_OF_A_COPY = re.compile(
    r"_(jpe?g|png|bmp|webp|tiff?)\.rf\.[0-9a-f]+$"  # Roboflow's
    r"|\.(jpe?g|png)_[0-9a-f-]{36}$"  # Augmentor's
    rf"|([ _.-]+({CHANGES})([ _-]?\(?-?\d+\)?){{0,2}})+$"
    r"|^aug(mented)?[ _-]?\d+[_-](?=.*[a-z])",
    re.IGNORECASE,
)
COUNTER = re.compile(r"[^\W\d]*[ -]?\d{1,2}|\d+")  # each split may number its folders and files anew


def guessed(source: str, name: str) -> str:
    return f"{source}: {name}" if name else ""


def group_source(item: Item) -> str:
    prefix = item.group.partition(": ")[0]
    return prefix if prefix in GUESSES else COLUMN


def is_guess(item: Item) -> bool:
    return item.group.startswith(f"{group_source(item)}: ")


def group_key(item: Item) -> str:
    """Return the group without letter case. A needless merge is harmless, but a missed one is a leak."""
    return item.group.casefold()


def group_numbers(items: Sequence[Item]) -> np.ndarray:
    """Number the independent draws from 0. Images that are related, even through others, are one draw."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while key in parents:
            parents[key] = parents.get(parents[key], parents[key])
            key = parents[key]
        return key

    keys = [item.content or (item.path,) for item in items]
    for item, key in zip(items, keys, strict=True):
        for tie in (group_key(item), max(0, item.lookalike)):
            if tie and root(key) != root(tie):
                parents[root(key)] = root(tie)
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(root(key), len(numbers)) for key in keys], np.int64)


def related_sets(items: list[Item]) -> list[list[Item]]:
    """The images of each independent draw."""
    members = defaultdict(list)
    for item, number in zip(items, group_numbers(items).tolist(), strict=True):
        members[number].append(item)
    return list(members.values())


def are_related(items: list[Item], others: list[Item]) -> np.ndarray:
    """Whether each of the items is related to one of the others."""
    numbers = group_numbers(items + others)
    return np.isin(numbers[: len(items)], numbers[len(items) :])


def describe_groups(dataset: Dataset) -> Json | None:
    """The sets of related training images, and what shows them. Mere copies of a file do not count."""
    distinct = list({item.content: item for item in dataset.items if item.given_split == "train"}.values())
    sets = [members for members in related_sets(distinct) if len(members) > 1]
    if not sets:
        return None
    groups = Counter((group_source(item), group_key(item)) for item in distinct if item.group)
    lookalikes = Counter(item.lookalike for item in distinct if item.lookalike > 0)
    sources = sorted({source for (source, _), size in groups.items() if size > 1}, key=GUESSES.index)
    if any(size > 1 for size in lookalikes.values()):
        sources.append(LOOKALIKES)
    return {"count": len(sets), "images": sum(map(len, sets)), "source": " and ".join(sources)}


def with_guessed_groups(dataset: Dataset) -> Dataset:
    """Drop the guessed ids that cannot be subjects, and look for groups in the other images' paths."""
    if not dataset.finds_groups:
        return dataset
    items = dataset.items
    for source in (COLUMN, DICOM):
        names = [item.group if item.group.startswith(f"{source}: ") else "" for item in items]
        rows = list(zip(items, names, _shares_of_class(dataset, names), strict=True))
        named = [(item.given_split, share) for item, name, share in rows if name]
        shares = [share for split, share in named if split == "train"] or [share for _, share in named]
        # One id for all anonymous patients is too large.
        if shares and np.median(shares) > LARGEST_ID:
            items = [item._replace(group="") if name else item for item, name, _ in rows]
    if dataset.false_guesses:
        is_false = [is_guess(item) and group_source(item) in dataset.false_guesses for item in items]
        items = [
            item._replace(group="") if false else item for item, false in zip(items, is_false, strict=True)
        ]
    below = [_folders_below_class(item) for item in items]
    for depth in range(max(map(len, below), default=0)):
        names = [folders[depth] if depth < len(folders) else "" for folders in below]
        items = _grouped(replace(dataset, items=items), FOLDERS, names, LARGEST_FOLDER)
    items = _grouped(replace(dataset, items=items), FILE_NAMES, _originals(items), LARGEST_ID)
    return replace(dataset, items=items)


def _grouped(dataset: Dataset, source: str, names: list[str], largest: float) -> list[Item]:
    """Give these groups to the images that have none, except those that are too large or have one image."""
    if source in dataset.false_guesses:
        return dataset.items
    sizes = Counter(names)
    rows = zip(dataset.items, names, _shares_of_class(dataset, names), strict=True)
    return [
        item._replace(group=guessed(source, name))
        if name and not item.group and sizes[name] > 1 and share <= largest
        else item
        for item, name, share in rows
    ]


def _shares_of_class(dataset: Dataset, names: list[str]) -> list[float]:
    """For each image, the part of its class that has the same name: in training, or else in its own split."""
    if not any(names):
        return [0.0] * len(names)
    has_one_label = dataset.task.has_one_label
    classes = [(item.given_split, item.label if has_one_label else "") for item in dataset.items]
    sizes = Counter(classes)
    counts = Counter(zip(names, classes, strict=True))
    shares = {(name, *part): count / sizes[part] for (name, part), count in counts.items()}
    rows = zip(names, classes, strict=True)
    return [shares.get((name, "train", label), shares[name, split, label]) for name, (split, label) in rows]


def _local(name: str, last_part: str, item: Item) -> str:
    return f"{item.given_split}/{name}" if COUNTER.fullmatch(last_part) else name


def _folders_below_class(item: Item) -> list[str]:
    """A name for each folder between the class's and the image."""
    *folders, _ = item.path.split("/")
    if item.label not in folders:
        return []
    start = folders.index(item.label) + 1
    ends = range(start + 1, len(folders) + 1)
    return [_local("/".join(folders[start:end]), folders[start], item) for end in ends]


def _originals(items: list[Item]) -> list[str]:
    """For each augmented copy and its original, the class and the name without the marks of a copy."""
    stems = [posixpath.splitext(posixpath.basename(item.path))[0] for item in items]
    plain = [MARK_OF_A_COPY.sub("", stem) for stem in stems]
    names = [_local(f"{item.label}/{name}", name, item) for item, name in zip(items, plain, strict=True)]
    copied = {name for name, stem, unmarked in zip(names, stems, plain, strict=True) if stem != unmarked}
    return [name if name in copied else "" for name in names]
