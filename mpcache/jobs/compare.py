"""Caches → a run for each head on each, and a report that says which to ship."""

import time
from collections.abc import Sequence
from pathlib import Path

from mpcache import files
from mpcache.config.jobs import ExecutionConfig, SeriesConfig
from mpcache.config.setting import given_values
from mpcache.config.training import TrainConfig
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError, flag, require_choice, require_seed, some_of
from mpcache.experiments.comparable import comparable_caches
from mpcache.experiments.comparison import Comparison, Models
from mpcache.experiments.run_comparison import compare_runs
from mpcache.files import StrPath
from mpcache.heads import HEADS
from mpcache.isolation import isolated
from mpcache.ranks import Ranks, is_launched
from mpcache.runs.run import SERIES, Run
from mpcache.specs import RUN_RECORD, Json

DEFAULT_HEADS = ("linear", "knn", "mp", "attentive", "ridge")
FOR_RUNS = {"caches", "output", "device", "precision", "force"}


@isolated
def compare(
    caches: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    heads: str | Sequence[str] | None = None,
    tune: str | Sequence[str] | None = None,
    from_block: int | None = None,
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

    `heads` is a list of names, or "all". `tune` adds a row for each of these tunings with the mp head, which
    takes far longer. The seeds are `seed` and those that follow it.

    In place of caches, this takes finished runs and at most one dataset, on which it scores them.
    """
    given, started = given_values(locals()), time.perf_counter()
    if is_launched():
        raise MpcacheError("compare runs in one process. Start it without torchrun.")
    paths = [
        Path(path) for path in ([given["caches"]] if isinstance(given["caches"], str) else given["caches"])
    ]
    if any((path / RUN_RECORD).is_file() for path in paths):
        return _of_runs(paths, given) | {"seconds": time.perf_counter() - started}
    names, are_named = _head_names(heads)
    tunings = list(dict.fromkeys(["psrp"] * ("mp+" in names) + (_listed(tune) if tune is not None else [])))
    if from_block is not None and not tunings:
        raise MpcacheError("--from-block needs a tuning. Give --tune NAME, or --heads mp+.")
    settings = {name: given[name] for name in TrainConfig.settings() if name in given and name != "tune"}
    config, hardware = TrainConfig.build(settings), Hardware.of(ExecutionConfig.build(given), Ranks())
    all_seeds = range(config.seed, config.seed + (SeriesConfig.build(given).seeds or 1))
    require_seed(all_seeds[-1])
    datasets = comparable_caches(paths)
    folder = Path(output) if output else files.named_after(datasets[0].path, "-compare")
    models = Models([name for name in names if name != "mp+"], are_named, tunings, all_seeds)
    results = Comparison(settings, datasets, hardware, models).run(folder, force)
    return results | {"dataset": None, "seconds": time.perf_counter() - started}


def _of_runs(paths: list[Path], given: Json) -> Json:
    runs = [path for path in paths if (path / RUN_RECORD).is_file()]
    if len(others := [path for path in paths if path not in runs]) > 1:
        raise MpcacheError(
            f"Runs are compared on one dataset, and none of these is a run: {some_of(others)}."
        )
    if others and (not others[0].exists() or (others[0] / SERIES).exists()):
        Run.load(others[0])  # this says what is wrong with it
    for name in sorted(given.keys() - FOR_RUNS - ({"seeds"} if given["seeds"] == 1 else set())):
        raise MpcacheError(f"{flag(name)} is for training, and finished runs are only scored. Leave it out.")
    folder = Path(given.get("output") or files.named_after(runs[0], "-compare"))
    precision = "fp32" if given["precision"] == "auto" else given["precision"]
    return compare_runs(runs, next(iter(others), None), folder, given["device"], precision, given["force"])


def _head_names(heads: str | Sequence[str] | None) -> tuple[list[str], bool]:
    """The names, and whether the user gave them one by one."""
    if heads is None:
        return list(DEFAULT_HEADS), False
    names = _listed(heads)
    for name in names:
        require_choice("head", name, [*HEADS, "mp+", "all"])
    if "all" in names:
        return [*HEADS, *(name for name in names if name == "mp+")], False
    return list(dict.fromkeys(names)), True


def _listed(names: str | Sequence[str]) -> list[str]:
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names)] or [""]
