"""Published datasets, as downloaded. Each reader gives None for a folder that is not its own."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import SPLITS, Dataset, Item, Skipped, sorted_labels
from mpcache.data.formats import has_image_suffix
from mpcache.data.images.samples import CIFAR_FILES, CIFAR_LABEL_BYTES, CIFAR_RECORD_BYTES
from mpcache.data.listing import find_images
from mpcache.data.tables.datasets import read_table
from mpcache.errors import MpcacheError, shortlist

BIRD_PATHS = "images.txt"
BIRD_LABELS = "image_class_labels.txt"
BIRD_SPLITS = "train_test_split.txt"
BIRD_NAMES = "classes.txt"
BIRD_SIDES = {"1": "train", "0": "test"}
CIFAR_NAMES = "fine_label_names.txt"
# The 15 corruptions of the mCE, each with AlexNet's error (Hendrycks and Dietterich, ICLR 2019).
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
CORRUPTIONS = (*ALEXNET_ERRORS, "speckle_noise", "gaussian_blur", "spatter", "saturate")
SEVERITIES = ("1", "2", "3", "4", "5")
GROUPS = frozenset(f"{corruption}/{severity}" for corruption in CORRUPTIONS for severity in SEVERITIES)
FLOWER_SPLITS = {"train": "trnid", "val": "valid", "test": "tstid"}
DOG_LISTS = {"train": "train_list.mat", "test": "test_list.mat"}
CAR_TRAINING = "devkit/cars_train_annos.mat"
CAR_TEST = "cars_test_annos_withlabels.mat"
CAR_NAMES = "devkit/cars_meta.mat"
VPT_IMAGE_FOLDERS = ("", "images/", "Images/")  # where the paths start, in one dataset or another
VPT_FIRST_ENTRY = re.compile(r'[^"]*"([^"]+)"\s*:\s*[^\s{\[]')
VTAB_LISTS = {"train": "train800.txt", "val": "val200.txt", "test": "test.txt"}
VTAB_TELLING = [VTAB_LISTS["train"], VTAB_LISTS["val"]]
# Each task, as a pattern for the names that its folder has in the usual downloads.
VTAB_GROUPS = {
    "natural": ["cifar(?!10$)", "caltech", "dtd", "flowers", "pets?$", "svhn", "sun397"],
    "specialized": ["camelyon", "eurosat", "resisc", "retinopathy"],
    "structured": [
        *("clevr.*count", "clevr.*dist", "dmlab", "kitti"),
        *("dsprites.*(loc|position)", "dsprites.*ori", "norb.*azi", "norb.*ele"),
    ],
}


Row = tuple[str, int, str]  # path, class number, split


def _has_layout(root: Path, telling: list[str], others: list[str]) -> bool:
    """Whether any `telling` file exists. If so, require all files: a partial download is another dataset."""
    found = next((name for name in telling if (root / name).is_file()), None)
    missing = [name for name in telling + others if not (root / name).exists()]
    if found and missing:
        raise MpcacheError(
            f"{root} has {found}, but lacks {', '.join(missing)}. Complete the download, or give a table."
        )
    return found is not None


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except MpcacheError:
        raise
    except Exception as error:  # parsers raise all kinds of exceptions on damaged files
        raise MpcacheError(
            f"{path} is not as published ({type(error).__name__}: {str(error)[:100]}). Download it again."
        ) from None


def _class_labels(numbers: set[int], names: Mapping[int, str]) -> dict[int, str]:
    """Name numbered classes. Prefix the numbers unless the names are distinct and sort in official order."""
    if not numbers <= names.keys():
        return {number: str(number) for number in numbers}
    in_order = [names[number] for number in sorted(numbers)]
    digits = len(str(max(numbers, default=0)))
    if sorted_labels(in_order) == in_order:
        return {number: names[number] for number in numbers}
    return {number: f"{number:0{digits}} {names[number]}" for number in numbers}


def read_birds(root: Path) -> Dataset | None:
    if not _has_layout(root, [BIRD_LABELS], [BIRD_PATHS, BIRD_SPLITS, "images"]):
        return None
    paths = _values(root / BIRD_PATHS)
    with _parsing(root / BIRD_LABELS):
        numbers = {key: int(value) for key, value in _values(root / BIRD_LABELS).items()}
    with _parsing(root / BIRD_SPLITS):
        splits = {key: BIRD_SIDES[value] for key, value in _values(root / BIRD_SPLITS).items()}
    for name, listed in ((BIRD_LABELS, numbers), (BIRD_SPLITS, splits)):
        if odd := sorted(paths.keys() ^ listed.keys()):
            raise MpcacheError(f"{root}: {BIRD_PATHS} and {name} differ in the images {shortlist(odd)}.")
    names = {}
    if (root / BIRD_NAMES).exists():
        with _parsing(root / BIRD_NAMES):
            names = {int(key): name for key, name in _values(root / BIRD_NAMES).items()}
        if lost := sorted(set(numbers.values()) - names.keys()):
            raise MpcacheError(f"{root / BIRD_NAMES} lacks the classes {shortlist(lost)}. Download it again.")
    return _dataset(root, [(f"images/{paths[key]}", numbers[key], splits[key]) for key in paths], names)


def _values(path: Path) -> dict[str, str]:
    with _parsing(path):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
        values = dict(line.split(maxsplit=1) for line in lines)
    if len(values) < len(lines):
        raise MpcacheError(f"{path} lists an id twice. Download it again.")
    return values


def read_cifar(root: Path) -> Dataset | None:
    """CIFAR-100's binary files. An image's path is its file's and its number, such as `train.bin/00042`."""
    if all((root / name).is_file() for name in ("train", "test", "meta")):
        raise MpcacheError(
            f"{root} is CIFAR-100's Python version, whose pickles could run code. Get the binary version."
        )
    if not ((root / CIFAR_NAMES).exists() or all((root / name).is_file() for name in CIFAR_FILES)):
        return None
    _has_layout(root, [CIFAR_NAMES, *CIFAR_FILES], [])
    with _parsing(root / CIFAR_NAMES):
        lines = (root / CIFAR_NAMES).read_text("utf-8-sig").splitlines()
    names = dict(enumerate(filter(None, map(str.strip, lines))))
    labels = _class_labels(set(names), names)
    items = []
    for name in CIFAR_FILES:
        with _parsing(root / name):
            records = np.memmap(root / name, np.uint8, "r").reshape(-1, CIFAR_RECORD_BYTES)
            numbers = records[:, CIFAR_LABEL_BYTES - 1].tolist()
            split = name.removesuffix(".bin")
            items += [Item(f"{name}/{index:05}", labels[n], split) for index, n in enumerate(numbers)]
    return Dataset(root, items)


def read_imagenet_c(root: Path) -> Dataset | None:
    """Corruption/severity/class folders, perhaps below a folder for each kind of corruption.

    All its images are for testing. An image's group is its corruption and severity, such as `fog/3`.
    """
    places = [root, *(path for path in root.iterdir() if path.is_dir())]
    candidates = [place / name for place in places for name in CORRUPTIONS]
    if root.name in CORRUPTIONS:
        candidates.insert(0, root)
    folders = [folder for folder in candidates if _has_severities(folder)]
    if not folders or any(place.name.lower() == "train" for place in places[1:]):  # snow may be a class
        return None
    if len({folder.name for folder in folders}) < len(folders):
        raise MpcacheError(f"{root} holds a corruption in two places. Give one copy of ImageNet-C.")
    dataset = Dataset(root, [])
    starts = {
        folder.name: "".join(f"{part}/" for part in folder.relative_to(root).parts) for folder in folders
    }
    for path in find_images(root):
        corruption = next((name for name, start in starts.items() if path.startswith(start)), "")
        severity, *below = path.removeprefix(starts.get(corruption, "")).split("/")
        if corruption and severity in SEVERITIES and len(below) > 1:
            dataset.items.append(Item(path, below[0], "test", f"{corruption}/{severity}"))
        else:
            dataset.skipped.append(Skipped(path, "not in a corruption/severity/class folder"))
    return dataset


def _has_severities(folder: Path) -> bool:
    return any(inner.is_dir() for severity in SEVERITIES for inner in (folder / severity).glob("[!.]*"))


def read_flowers(root: Path) -> Dataset | None:
    if not _has_layout(root, ["imagelabels.mat", "setid.mat"], ["jpg"]):
        return None
    with _parsing(root / "imagelabels.mat"):
        numbers = dict(enumerate(map(int, _variable(root / "imagelabels.mat", "labels")), 1))
    with _parsing(root / "setid.mat"):
        rows = [
            (f"jpg/image_{image:05}.jpg", numbers[image], split)
            for split, name in FLOWER_SPLITS.items()
            for image in map(int, _variable(root / "setid.mat", name))
        ]
    return _dataset(root, rows, {})


def read_dogs(root: Path) -> Dataset | None:
    if not _has_layout(root, list(DOG_LISTS.values()), ["Images"]):
        return None
    rows: list[Row] = []
    for split, name in DOG_LISTS.items():
        with _parsing(root / name):
            stems, numbers = (_variable(root / name, key) for key in ("annotation_list", "labels"))
            rows += [(f"Images/{s.strip()}.jpg", int(n), split) for s, n in zip(stems, numbers, strict=True)]
    names = {number: path.split("/")[1] for path, number, _ in rows if path.count("/") > 1}
    return _dataset(root, rows, names)


def read_cars(root: Path) -> Dataset | None:
    # The test labels are a separate download.
    test = f"devkit/{CAR_TEST}" if (root / "devkit" / CAR_TEST).exists() else CAR_TEST
    if not _has_layout(root, [CAR_TRAINING, test], ["cars_train", "cars_test"]):
        return None
    rows: list[Row] = []
    for split, name in (("train", CAR_TRAINING), ("test", test)):
        with _parsing(root / name):
            cars = _variable(root / name, "annotations")
            rows += [(f"cars_{split}/{car['fname']}", int(car["class"]), split) for car in cars]
    with _parsing(root / CAR_NAMES):
        names = _variable(root / CAR_NAMES, "class_names") if (root / CAR_NAMES).exists() else []
        return _dataset(root, rows, {number: name.strip() for number, name in enumerate(names, 1)})


def _variable(path: Path, name: str) -> list[Any]:
    from scipy.io import loadmat

    return np.ravel(loadmat(str(path), variable_names=[name], simplify_cells=True)[name]).tolist()


def _dataset(root: Path, rows: list[Row], names: dict[int, str]) -> Dataset:
    labels = _class_labels({number for _, number, _ in rows}, names)
    return Dataset(root, [Item(path, labels[number], split) for path, number, split in rows])


def read_vpt_json(root: Path) -> Dataset | None:
    is_listed = any(_lists_images(root / f"{split}.json") for split in SPLITS)
    if not (is_listed and (root / "train.json").is_file()):  # other tools write a train.json too
        return None
    items = []
    for split in SPLITS:
        path = root / f"{split}.json"
        if not path.exists():
            continue
        with _parsing(path):
            text = path.read_text("utf-8-sig")
            pairs = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=_whole)
        if not (isinstance(pairs, tuple) and all(isinstance(label, str) and label for _, label in pairs)):
            raise MpcacheError(f"{path} must be one object that gives each path a whole number or a name.")
        items += [Item(name.replace("\\", "/"), label, split) for name, label in pairs]
    start = max(VPT_IMAGE_FOLDERS, key=lambda top: sum((root / top / i.path).exists() for i in items[:100]))
    items = [item._replace(path=Path(start, item.path).as_posix()) for item in dict.fromkeys(items)]
    return Dataset(root, items)


def _whole(number: str) -> str | None:
    return str(int(float(number))) if float(number).is_integer() else None


def _lists_images(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first = VPT_FIRST_ENTRY.match(file.read(8192))
    return first is not None and has_image_suffix(first[1])


def read_vtab(root: Path) -> Dataset | None:
    if tasks := tasks_in(root):
        raise MpcacheError(
            f"{root} holds the VTAB-1k tasks {shortlist([task.name for task in tasks], 3)}. "
            "Give one of them, or give this folder to `mpcache probe --recipe vtab`."
        )
    if not _has_layout(root, VTAB_TELLING, [VTAB_LISTS["test"]]):
        return None
    dataset = Dataset(root, [])
    for split, name in VTAB_LISTS.items():
        listed = read_table(root / name, root, SourceConfig())
        dataset.items += [item._replace(split=split) for item in listed.items]
        dataset.skipped += listed.skipped
    return dataset


def tasks_in(folder: Path) -> list[Path]:
    if any((folder / name).exists() for name in VTAB_TELLING):
        return []
    return sorted({found.parent for name in VTAB_TELLING for found in folder.glob(f"[!.]*/{name}")})


def vtab_groups(tasks: list[str]) -> dict[str, str | None]:
    """Map each task folder to its group, or to None if it is not named after one of the 19 tasks."""
    groups: dict[str, str | None] = dict.fromkeys(tasks)
    for group, patterns in VTAB_GROUPS.items():
        for pattern in patterns:
            found = [task for task in tasks if re.search(pattern, re.sub(r"[\W_]", "", task.lower()))]
            if len(found) > 1:
                raise MpcacheError(
                    f"{shortlist(found)} are one VTAB-1k task, which would count twice. Keep one."
                )
            groups |= dict.fromkeys(found, group)
    return groups


# VPT's files come first: they are added to a download in order to replace its splits.
READERS = {
    "VPT's JSON splits": read_vpt_json,
    "a VTAB-1k task": read_vtab,
    "CUB-200 or NABirds": read_birds,
    "Flowers-102": read_flowers,
    "Stanford Dogs": read_dogs,
    "Stanford Cars": read_cars,
    "CIFAR-100": read_cifar,
    "ImageNet-C": read_imagenet_c,
}


def read_published(root: Path) -> Dataset | None:
    for name, read in READERS.items():
        if dataset := read(root):
            if not dataset.items:
                raise MpcacheError(f"{root} looks like {name}, but lists no image.")
            dataset.layout = name
            return dataset
    return None
