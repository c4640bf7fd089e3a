"""Flowers-102, Stanford Dogs and Stanford Cars, whose lists are MATLAB files."""

from pathlib import Path
from typing import Any

import numpy as np

from mpcache.data.dataset import Dataset, Item
from mpcache.data.published.parts import class_labels, has_layout, parsing

FLOWER_SPLITS = {"train": "trnid", "val": "valid", "test": "tstid"}
DOG_LISTS = {"train": "train_list.mat", "test": "test_list.mat"}
CAR_TRAINING, CAR_TEST, CAR_NAMES = (
    "devkit/cars_train_annos.mat",
    "cars_test_annos_withlabels.mat",
    "devkit/cars_meta.mat",
)

Row = tuple[str, int, str]  # path, class number, split


def read_flowers(root: Path) -> Dataset | None:
    if not has_layout(root, ["imagelabels.mat", "setid.mat"], ["jpg"]):
        return None
    with parsing(root / "imagelabels.mat"):
        numbers = dict(enumerate(map(int, _variable(root / "imagelabels.mat", "labels")), 1))
    with parsing(root / "setid.mat"):
        rows = [
            (f"jpg/image_{image:05}.jpg", numbers[image], split)
            for split, name in FLOWER_SPLITS.items()
            for image in map(int, _variable(root / "setid.mat", name))
        ]
    return _dataset(root, rows, {})


def read_dogs(root: Path) -> Dataset | None:
    if not has_layout(root, list(DOG_LISTS.values()), ["Images"]):
        return None
    rows: list[Row] = []
    for split, name in DOG_LISTS.items():
        with parsing(root / name):
            stems, numbers = (_variable(root / name, key) for key in ("annotation_list", "labels"))
            rows += [(f"Images/{s.strip()}.jpg", int(n), split) for s, n in zip(stems, numbers, strict=True)]
    return _dataset(
        root, rows, {number: path.split("/")[1] for path, number, _ in rows if path.count("/") > 1}
    )


def read_cars(root: Path) -> Dataset | None:
    test = (
        f"devkit/{CAR_TEST}" if (root / "devkit" / CAR_TEST).exists() else CAR_TEST
    )  # the test labels are a separate download
    if not has_layout(root, [CAR_TRAINING, test], ["cars_train", "cars_test"]):
        return None
    rows: list[Row] = []
    for split, name in (("train", CAR_TRAINING), ("test", test)):
        with parsing(root / name):
            cars = _variable(root / name, "annotations")
            rows += [(f"cars_{split}/{car['fname']}", int(car["class"]), split) for car in cars]
    with parsing(root / CAR_NAMES):
        names = _variable(root / CAR_NAMES, "class_names") if (root / CAR_NAMES).exists() else []
        return _dataset(root, rows, {number: name.strip() for number, name in enumerate(names, 1)})


def _variable(path: Path, name: str) -> list[Any]:
    from scipy.io import loadmat

    return np.ravel(loadmat(str(path), variable_names=[name], simplify_cells=True)[name]).tolist()


def _dataset(root: Path, rows: list[Row], names: dict[int, str]) -> Dataset:
    labels = class_labels({number for _, number, _ in rows}, names)
    return Dataset(root, [Item(path, labels[number], split) for path, number, split in rows])
