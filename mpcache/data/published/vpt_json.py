"""The VPT paper's split files: train.json, val.json and test.json, each an object of path → label."""

import json
import re
from pathlib import Path

from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.formats import has_image_suffix
from mpcache.data.published.parts import parsing
from mpcache.errors import MpcacheError

IMAGE_FOLDERS = ("", "images/", "Images/")  # where the paths start, in one dataset or another
FIRST_ENTRY = re.compile(r'[^"]*"([^"]+)"\s*:\s*[^\s{\[]')


def read(root: Path) -> Dataset | None:
    is_listed = any(_lists_images(root / f"{split}.json") for split in SPLITS)
    if not (is_listed and (root / "train.json").is_file()):  # other tools write a train.json too
        return None
    items = []
    for split in SPLITS:
        if (path := root / f"{split}.json").exists():
            with parsing(path):
                text = path.read_text("utf-8-sig")
                pairs = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=_whole)
            if not (isinstance(pairs, tuple) and all(isinstance(label, str) and label for _, label in pairs)):
                raise MpcacheError(
                    f"{path} must be one object that gives each path a whole number or a name."
                )
            items += [Item(name.replace("\\", "/"), label, split) for name, label in pairs]
    start = max(IMAGE_FOLDERS, key=lambda folder: sum((root / folder / i.path).exists() for i in items[:100]))
    return Dataset(
        root, [item._replace(path=Path(start, item.path).as_posix()) for item in dict.fromkeys(items)]
    )


def _whole(number: str) -> str | None:
    return str(int(float(number))) if float(number).is_integer() else None


def _lists_images(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first = FIRST_ENTRY.match(file.read(8192))
    return first is not None and has_image_suffix(first[1])
