"""CUB-200-2011 and NABirds: files of `id value` lines."""

from pathlib import Path

from mpcache.data.dataset import Dataset, Item
from mpcache.data.published.parts import class_labels, has_layout, parsing
from mpcache.errors import MpcacheError, some_of

PATHS, LABELS, SPLITS, NAMES = "images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt"
SIDES = {"1": "train", "0": "test"}


def read(root: Path) -> Dataset | None:
    if not has_layout(root, [LABELS], [PATHS, SPLITS, "images"]):
        return None
    paths = _values(root / PATHS)
    with parsing(root / LABELS):
        numbers = {key: int(value) for key, value in _values(root / LABELS).items()}
    with parsing(root / SPLITS):
        splits = {key: SIDES[value] for key, value in _values(root / SPLITS).items()}
    for name, listed in ((LABELS, numbers), (SPLITS, splits)):
        if odd := sorted(paths.keys() ^ listed.keys()):
            raise MpcacheError(f"{root}: {PATHS} and {name} differ in the images {some_of(odd)}.")
    with parsing(root / NAMES):
        names = (
            {int(key): name for key, name in _values(root / NAMES).items()} if (root / NAMES).exists() else {}
        )
    if (root / NAMES).exists() and (unnamed := sorted(set(numbers.values()) - names.keys())):
        raise MpcacheError(f"{root / NAMES} lacks the classes {some_of(unnamed)}. Download it again.")
    labels = class_labels(set(numbers.values()), names)
    return Dataset(root, [Item(f"images/{paths[key]}", labels[numbers[key]], splits[key]) for key in paths])


def _values(path: Path) -> dict[str, str]:
    with parsing(path):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        values = dict(line.split(maxsplit=1) for line in lines)
    if len(values) < len(lines):
        raise MpcacheError(f"{path} lists an id twice. Download it again.")
    return values
