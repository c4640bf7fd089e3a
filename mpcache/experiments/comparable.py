"""Caches whose results can be set side by side: those of the same images, labels and splits."""

from collections import Counter
from pathlib import Path

from mpcache.data.splits import group_key
from mpcache.errors import MpcacheError, some_of
from mpcache.files import is_cache_path
from mpcache.training.data import TrainingData

ASPECTS = {
    "images": lambda item: item.content,
    "labels": lambda item: (item.content, item.label),
    "splits": lambda item: (item.content, item.label, item.split),
    "groups": lambda item: (item.content, item.label, item.split, group_key(item)),
}
MAX_CACHES = 100


def comparable_caches(paths: list[Path]) -> list[TrainingData]:
    if not 1 <= len(paths) <= MAX_CACHES:
        raise MpcacheError(f"compare takes from 1 to {MAX_CACHES} caches, not {len(paths)}.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise MpcacheError("A cache is given twice. To repeat its trainings, use --seeds.")
    for path in paths:
        if not is_cache_path(path):
            raise MpcacheError(f"{path} is not a cache (.zarr, .h5). Make one with `mpcache extract`.")
    first, *others = datasets = [TrainingData.of_cache(path) for path in paths]
    for other in others:
        _require_same_data(first, other)
    require_validation(first)
    return datasets


def require_validation(data: TrainingData) -> None:
    if not data.dataset.split("val"):
        raise MpcacheError(
            f"{data.path} has no validation split to choose a head on. Run `mpcache extract` again with "
            "--val-fraction 0.2, which computes no features anew."
        )


def _require_same_data(first: TrainingData, other: TrainingData) -> None:
    def refusal(aspect: str, examples: str) -> MpcacheError:
        return MpcacheError(
            f"{first.path} and {other.path} cannot be compared: their {aspect} differ ({examples}). Extract "
            "both from the same source, with the same --val-fraction and --seed."
        )

    for aspect, key in ASPECTS.items():
        ours, theirs = (Counter(map(key, data.dataset.items)) for data in (first, other))
        if odd := (ours - theirs) + (theirs - ours):
            paths = {item.path for m in (first, other) for item in m.dataset.items if key(item) in odd}
            raise refusal(aspect, some_of(sorted(paths), 3))
    if (first.dataset.task, first.dataset.classes) != (other.dataset.task, other.dataset.classes):
        raise refusal("targets", " against ".join(some_of(m.dataset.classes, 3) for m in (first, other)))
