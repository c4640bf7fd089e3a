"""A few images of each class, drawn by a seed."""

from collections import Counter
from dataclasses import replace

import xxhash

from mpcache.data.dataset import Dataset, Item
from mpcache.errors import MpcacheError
from mpcache.specs import CLASSIFICATION


def few_shots(dataset: Dataset, shots: int, seed: int) -> Dataset:
    """Validation is cut like training, or the choices would use labels that the model is said to lack.

    A draw depends on the images' contents alone, and holds every smaller draw of its seed.
    """
    if dataset.task != CLASSIFICATION:
        raise MpcacheError(f"--shots counts the images of a class, and these are {dataset.task} targets.")
    taken: Counter[tuple[str, str]] = Counter()
    kept: set[Item] = set()
    for item in sorted(dataset.items, key=lambda item: xxhash.xxh3_64_intdigest(item.content, seed)):
        taken[item.split, item.label] += 1
        if item.split == "test" or taken[item.split, item.label] <= shots:
            kept.add(item)
    return replace(dataset, items=[item for item in dataset.items if item in kept])


def short_classes(dataset: Dataset, shots: int) -> list[str]:
    counts = Counter(item.label for item in dataset.items if item.split == "train")
    return [name for name in dataset.classes if counts[name] < shots]
