"""The images that `eval` and `recall` score, and whether the model has seen them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.data.dataset import Dataset, Item, fingerprints
from mpcache.data.image_files import read_image
from mpcache.data.survey import content_hash


def dataset_of(cache: Cache, root: str | None) -> Dataset:
    """Without the files that were skipped when it was extracted."""
    dataset = cache.catalog.dataset
    return replace(dataset, skipped=[], root=Path(root or dataset.root))


def with_splits(items: list[Item]) -> list[Item]:
    return [item if item.split else item._replace(split="test") for item in items]


def leak_warnings(root: Path, items: list[Item], trained_on: np.ndarray) -> list[str]:
    """`items` have been read, so their files are sound."""
    warnings = []
    for split in ("val", "test") if len(trained_on) else ():
        contents = [i.content or content_hash(read_image(root / i.path)) for i in items if i.split == split]
        if seen := np.isin(fingerprints(contents), trained_on).sum():
            warnings.append(
                f"The run was trained on {seen:,} of the {len(contents):,} {split} images, so their figures "
                "are too good."
            )
    return warnings
