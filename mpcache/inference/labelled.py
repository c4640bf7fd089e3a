"""The images that `eval` and `recall` score, and whether the model has seen them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.config.inputs import SourceConfig
from mpcache.data.checks import seen_before
from mpcache.data.dataset import Dataset, Item
from mpcache.data.samples import content_hash
from mpcache.data.sources import read_dataset
from mpcache.errors import MpcacheError, flag
from mpcache.files import is_cache_path


def open_labelled(source: Path, config: SourceConfig) -> tuple[Cache | None, Dataset]:
    """Open a cache, a folder or a table. A cache's dataset comes without the files that it skipped."""
    if not is_cache_path(source):
        return None, read_dataset(source, config)
    for name in config.given().keys() - {"task", "root", "label_case", "val_fraction"}:
        raise MpcacheError(
            f"{flag(name)} was fixed when {source} was extracted. To change it, give the table instead."
        )
    cache = Cache(source)
    cache.require_labels()
    return cache, replace(cache.catalog.dataset, skipped=[], root=config.root or cache.catalog.dataset.root)


def with_splits(items: list[Item]) -> list[Item]:
    """Assign the images that have no split to the test split."""
    return [item if item.split else item._replace(split="test") for item in items]


def leak_warnings(dataset: Dataset, items: list[Item], trained_on: np.ndarray) -> list[str]:
    """Warn of scored images that the model was trained on. The `items` must be readable."""
    if not len(trained_on):
        return []
    reader = dataset.reader
    held_out = (item for item in items if item.split != "train")
    hashed = [i._replace(content=i.content or content_hash(reader.read(i.path))) for i in held_out]
    return seen_before(hashed, trained_on, "The run", dataset.noun)
