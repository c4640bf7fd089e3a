"""The images that `eval` and `recall` score, and whether the model has seen them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mpcache.cache.formats import is_cache_path
from mpcache.cache.reader import Cache
from mpcache.data.audit import seen_before
from mpcache.data.dataset import Dataset, Item
from mpcache.data.image_files import content_hash, read_image
from mpcache.data.sources import Source
from mpcache.jobs.arguments import Arguments


def open_labelled(arguments: Arguments, source: Source) -> tuple[Cache | None, Dataset]:
    """A cache's dataset comes without the files that were skipped when it was extracted."""
    if not is_cache_path(source.path):
        return None, source.read()
    arguments.refuse(
        ["path_column", "label_column", "split_column", "label_separator", "decimal_mark"],
        f"was fixed when {source.path} was extracted",
        "To change it, give the table instead.",
    )
    cache = Cache(source.path)
    return cache, replace(cache.catalog.dataset, skipped=[], root=source.root or cache.catalog.dataset.root)


def with_splits(items: list[Item]) -> list[Item]:
    return [item if item.split else item._replace(split="test") for item in items]


def leak_warnings(root: Path, items: list[Item], trained_on: np.ndarray) -> list[str]:
    """`items` have been read, so their files are sound."""
    if not len(trained_on):
        return []
    held_out = (item for item in items if item.split != "train")
    hashed = [i._replace(content=i.content or content_hash(read_image(root / i.path))) for i in held_out]
    return seen_before(hashed, trained_on, "The run")
