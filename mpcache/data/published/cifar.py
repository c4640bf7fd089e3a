"""CIFAR-100's binary files. An image's path is its file's and its number, such as `train.bin/00042`."""

from pathlib import Path

import numpy as np

from mpcache.data.dataset import Dataset, Item
from mpcache.data.published.parts import class_labels, has_layout, parsing
from mpcache.data.samples import CIFAR_FILES, CIFAR_LABEL_BYTES, CIFAR_RECORD_BYTES
from mpcache.errors import MpcacheError

NAMES = "fine_label_names.txt"


def read(root: Path) -> Dataset | None:
    if all((root / name).is_file() for name in ("train", "test", "meta")):
        raise MpcacheError(
            f"{root} is CIFAR-100's Python version, whose pickles could run code. Get the binary version."
        )
    if not ((root / NAMES).exists() or all((root / name).is_file() for name in CIFAR_FILES)):
        return None
    has_layout(root, [NAMES, *CIFAR_FILES], [])
    with parsing(root / NAMES):
        lines = (root / NAMES).read_text("utf-8-sig").splitlines()
    names = dict(enumerate(filter(None, map(str.strip, lines))))
    labels, items = class_labels(set(names), names), []
    for name in CIFAR_FILES:
        with parsing(root / name):
            records = np.memmap(root / name, np.uint8, "r").reshape(-1, CIFAR_RECORD_BYTES)
            numbers = records[:, CIFAR_LABEL_BYTES - 1].tolist()
            items += [
                Item(f"{name}/{i:05}", labels[n], name.removesuffix(".bin")) for i, n in enumerate(numbers)
            ]
    return Dataset(root, items)
