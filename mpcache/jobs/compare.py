"""Caches → a run for each head on each, and a report that says which to ship."""

import time
from collections.abc import Sequence
from pathlib import Path

from mpcache import files
from mpcache.config.jobs import ExecutionConfig, SeriesConfig
from mpcache.config.setting import given_values
from mpcache.config.training import TrainConfig
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError, require_choice, require_seed
from mpcache.experiments.comparable import comparable_caches
from mpcache.experiments.comparison import Comparison
from mpcache.files import StrPath
from mpcache.heads import HEADS
from mpcache.isolation import isolated
from mpcache.ranks import Ranks, is_launched
from mpcache.specs import Json

DEFAULT_HEADS = ("linear", "knn", "mp", "attentive", "ridge")


@isolated
def compare(
    caches: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    heads: str | Sequence[str] | None = None,
    seeds: int = 1,
    seed: int | None = None,
    epochs: int | None = None,
    lr: float | Sequence[float] | None = None,
    batch_size: int | None = None,
    train_tokens: int | None = None,
    balance: bool | None = None,
    samples: bool | None = None,
    device: str = "auto",
    precision: str = "auto",
    max_memory: float | None = None,
    force: bool = False,
) -> Json:
    """Fit several heads on one or several caches of the same images, and choose the best on validation.

    `heads` is a list of names, or "all". The seeds are `seed` and those that follow it.
    """
    given, started = given_values(locals()), time.perf_counter()
    if is_launched():
        raise MpcacheError("compare runs in one process. Start it without torchrun.")
    names, are_named = _head_names(heads)
    config, hardware = TrainConfig.build(given), Hardware.of(ExecutionConfig.build(given), Ranks())
    all_seeds = range(config.seed, config.seed + (SeriesConfig.build(given).seeds or 1))
    require_seed(all_seeds[-1])
    paths = [given["caches"]] if isinstance(given["caches"], str) else given["caches"]
    datasets = comparable_caches([Path(path) for path in paths])
    folder = Path(output) if output else files.named_after(datasets[0].path, "-compare")
    results = Comparison(config, datasets, hardware, names, are_named, all_seeds).run(folder, force)
    return results | {"seconds": time.perf_counter() - started}


def _head_names(heads: str | Sequence[str] | None) -> tuple[list[str], bool]:
    """The names, and whether the user gave them one by one."""
    if heads is None:
        return list(DEFAULT_HEADS), False
    names = [name.strip() for name in (heads.split(",") if isinstance(heads, str) else heads)] or [""]
    for name in names:
        if name == "mp+":
            raise MpcacheError("mp+ trains live, and compare uses caches. Run `mpcache probe --head mp+`.")
        require_choice("head", name, [*HEADS, "all"])
    return (list(HEADS), False) if "all" in names else (list(dict.fromkeys(names)), True)
