"""VTAB-1k: a folder for each task, with lists of `path label` lines."""

import re
from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset
from mpcache.data.published.parts import has_layout
from mpcache.data.tables import read_table
from mpcache.errors import MpcacheError, some_of

LISTS = {"train": "train800.txt", "val": "val200.txt", "test": "test.txt"}
TELLING = [LISTS["train"], LISTS["val"]]
# Each task, as a pattern for the names that its folder has in the usual downloads.
GROUPS = {
    "natural": ["cifar(?!10$)", "caltech", "dtd", "flowers", "pets?$", "svhn", "sun397"],
    "specialized": ["camelyon", "eurosat", "resisc", "retinopathy"],
    "structured": [
        *("clevr.*count", "clevr.*dist", "dmlab", "kitti"),
        *("dsprites.*(loc|position)", "dsprites.*ori", "norb.*azi", "norb.*ele"),
    ],
}


def read(root: Path) -> Dataset | None:
    if tasks := tasks_in(root):
        raise MpcacheError(
            f"{root} holds the VTAB-1k tasks {some_of([task.name for task in tasks], 3)}. Give one of them, "
            "or give this folder to `mpcache probe --recipe vtab`."
        )
    if not has_layout(root, TELLING, [LISTS["test"]]):
        return None
    dataset = Dataset(root, [])
    for split, name in LISTS.items():
        listed = read_table(root / name, root, SourceConfig())
        dataset.items += [item._replace(split=split) for item in listed.items]
        dataset.skipped += listed.skipped
    return dataset


def tasks_in(folder: Path) -> list[Path]:
    if any((folder / name).exists() for name in TELLING):
        return []
    return sorted({found.parent for name in TELLING for found in folder.glob(f"[!.]*/{name}")})


def groups_of(tasks: list[str]) -> dict[str, str | None]:
    """Map each task folder to its group, or to None if it is not named after one of the 19 tasks."""
    groups: dict[str, str | None] = dict.fromkeys(tasks)
    for group, patterns in GROUPS.items():
        for pattern in patterns:
            found = [task for task in tasks if re.search(pattern, re.sub(r"[\W_]", "", task.lower()))]
            if len(found) > 1:
                raise MpcacheError(
                    f"{some_of(found)} are one VTAB-1k task, which would count twice. Keep one."
                )
            groups |= dict.fromkeys(found, group)
    return groups
