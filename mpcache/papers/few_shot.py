"""A few images of each class, drawn by a seed."""

from dataclasses import replace
from itertools import compress, islice

import xxhash

from mpcache.data.dataset import Dataset, Item
from mpcache.data.groups import are_related, describe_groups
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import log


def few_shots(dataset: Dataset, shots: int, seed: int) -> Dataset:
    """Keep `shots` images per class in training, and in validation so that tuning sees no extra labels.

    A draw depends only on the images' contents, and includes every smaller draw with the same seed.
    """
    if not dataset.task.has_one_label:
        raise MpcacheError(f"--shots counts the images of a class, and these are {dataset.task} targets.")
    ranked: dict[tuple[str, str], list[Item]] = {}
    for item in sorted(dataset.items, key=lambda item: xxhash.xxh3_64_intdigest(item.content, seed)):
        ranked.setdefault((item.split, item.label), []).append(item)
    has_test = "test" in dataset.split_sizes
    splits: dict[Item, str] = {}
    if not has_test:
        log.info("The validation split serves as the test split. Other training images choose the settings.")
    for (split, _), items in ranked.items():
        if split == "test" or (split == "val" and not has_test):
            splits |= dict.fromkeys(items, "test")
        else:
            splits |= dict.fromkeys(items[:shots], split)
    if not has_test:
        training = dataset.split("train")
        shown = [item for item, split in splits.items() if split == "train"]
        taken = set(compress(training, are_related(training, shown)))
        for (split, _), items in ranked.items():
            free = (item for item in items if split == "train" and item not in taken)
            splits |= dict.fromkeys(islice(free, shots), "val")
        if describe_groups(dataset):
            _warn_of_thin_validation(splits)
    items = [item._replace(split=splits[item]) for item in dataset.items if item in splits]
    drawn = replace(dataset, items=items, warnings=list(dataset.warnings))
    counts = drawn.class_sizes("train")
    if short := [name for name in drawn.classes if counts[name] < shots]:
        drawn.warnings.append(f"These classes have fewer than {shots} training images: {shortlist(short)}.")
    return drawn


def _warn_of_thin_validation(splits: dict[Item, str]) -> None:
    trained = {item.label for item in splits if splits[item] == "train"}
    validated = {item.label for item in splits if splits[item] == "val"}
    if lacking := sorted(trained - validated):
        log.warning(
            "The training shots use every group of these classes, and leave none for validation: %s. "
            "To ignore the groups, give --group-column none.",
            shortlist(lacking),
        )
