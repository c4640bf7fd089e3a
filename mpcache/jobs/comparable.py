"""Caches whose results can be set side by side: those of the same images, labels and splits."""

from collections import Counter
from pathlib import Path

from mpcache.cache.formats import is_cache_path
from mpcache.data.splits import group_key
from mpcache.errors import MpcacheError, some_of
from mpcache.jobs.material import Material

ASPECTS = {
    "images": lambda item: item.content,
    "labels": lambda item: (item.content, item.label),
    "splits": lambda item: (item.content, item.label, item.split),
    "groups": lambda item: (item.content, item.label, item.split, group_key(item)),
}
MAX_CACHES = 100


def comparable_caches(paths: list[Path]) -> list[Material]:
    if not 1 <= len(paths) <= MAX_CACHES:
        raise MpcacheError(f"compare takes from 1 to {MAX_CACHES} caches, not {len(paths)}.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise MpcacheError("A cache is given twice. To repeat its trainings, use --seeds.")
    for path in paths:
        if not is_cache_path(path):
            raise MpcacheError(f"{path} is not a cache (.zarr, .h5). Make one with `mpcache extract`.")
    first, *others = materials = [Material.of_cache(path) for path in paths]
    for other in others:
        _require_same_data(first, other)
    if not first.items("val"):
        raise MpcacheError(
            f"{first.path} has no validation split to choose a head on. Run `mpcache extract` again with "
            "--val-fraction 0.2, which computes no features anew."
        )
    return materials


def _require_same_data(first: Material, other: Material) -> None:
    def refusal(aspect: str, examples: str) -> MpcacheError:
        return MpcacheError(
            f"{first.path} and {other.path} cannot be compared: their {aspect} differ ({examples}). Extract "
            "both from the same source, with the same --val-fraction and --seed."
        )

    for aspect, key in ASPECTS.items():
        ours, theirs = (Counter(map(key, material.dataset.items)) for material in (first, other))
        if odd := (ours - theirs) + (theirs - ours):
            paths = {item.path for m in (first, other) for item in m.dataset.items if key(item) in odd}
            raise refusal(aspect, some_of(sorted(paths), 3))
    if first.dataset.targets != other.dataset.targets:
        raise refusal("targets", " against ".join(some_of(m.dataset.classes, 3) for m in (first, other)))
