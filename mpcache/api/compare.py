"""Caches → a run for each head on each, and a report that says which to ship."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from mpcache.api.keywords import TrainingKeywords, spelled_out
from mpcache.config.inputs import SourceConfig
from mpcache.config.jobs import ExecutionConfig, SeriesConfig
from mpcache.config.setting import given_values
from mpcache.config.training import TrainConfig
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError, flag, require_choice, require_seed, shortlist
from mpcache.heads import HEADS
from mpcache.papers.benchmarks import open_source, source_of_run
from mpcache.runs.run import SERIES, Run, is_run
from mpcache.runtime.devices import Hardware
from mpcache.runtime.files import StrPath, named_after
from mpcache.runtime.isolation import isolated
from mpcache.runtime.paths import as_path
from mpcache.runtime.ranks import Ranks, is_launched
from mpcache.specs import Json
from mpcache.study.comparison import Models, compare_caches, compare_runs

DEFAULT_HEADS = ("linear", "knn", "mp", "attentive", "ridge")
KEYWORDS_FOR_RUNS = {"caches", "output", "device", "precision", "force"}


@isolated
@spelled_out
def compare(
    caches: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    heads: str | Sequence[str] | None = None,
    tune: str | Sequence[str] | None = None,
    seeds: int = 1,
    device: str = "auto",
    precision: str = "auto",
    max_memory: float | None = None,
    force: bool = False,
    **settings: Unpack[TrainingKeywords],
) -> Json:
    """Fit several heads on one or several caches of the same images, and choose the best on validation.

    `heads` is a list of names, or "all". `tune` adds a row for each of these tunings with the mp head, which
    takes far longer. The seeds are `seed` and those that follow it.

    In place of caches, this takes finished runs and at most one dataset, on which it scores them.
    """
    given = given_values(locals() | settings)
    started = time.perf_counter()
    if is_launched():
        raise MpcacheError("compare runs in one process. Start it without torchrun.")
    names = given["caches"]
    paths = [as_path(names)] if isinstance(names, str) else list(map(as_path, names))
    if any(map(is_run, paths)):
        return _compare_finished_runs(paths, given) | {"seconds": time.perf_counter() - started}
    heads, are_named = _head_names(heads)
    tunings = ["psrp"] if "mp+" in heads else []
    if tune is not None:
        tunings = list(dict.fromkeys(tunings + _listed(tune)))
    if "from_block" in given and not tunings:
        raise MpcacheError("--from-block needs a tuning. Give --tune NAME, or --heads mp+.")
    for_training = (TrainConfig.settings() | ExecutionConfig.settings()).keys() - {"tune"}
    training = {name: value for name, value in given.items() if name in for_training}
    first_seed = TrainConfig.build(training).seed
    hardware = Hardware.of(ExecutionConfig.build(given), Ranks())
    all_seeds = range(first_seed, first_seed + (SeriesConfig.build(given).seeds or 1))
    require_seed(all_seeds[-1])
    folder = Path(output or named_after(paths[0] if paths else Path(), "-compare"))
    models = Models([name for name in heads if name != "mp+"], are_named, tunings, all_seeds)
    results = compare_caches(list(map(Source, paths)), models, training, folder, hardware)
    return results | {"dataset": None, "seconds": time.perf_counter() - started}


def _compare_finished_runs(paths: list[Path], given: Json) -> Json:
    others = [path for path in paths if not is_run(path)]
    if len(others) > 1:
        raise MpcacheError(
            f"Runs are compared on one dataset, and none of these is a run: {shortlist(others)}."
        )
    if others and (not others[0].exists() or (others[0] / SERIES).exists()):
        Run.load(others[0])  # this says what is wrong with it
    unused = given.keys() - KEYWORDS_FOR_RUNS
    if given["seeds"] == 1:
        unused.remove("seeds")
    if unused:
        raise MpcacheError(
            f"{flag(min(unused))} is for training, and finished runs are only scored. Leave it out."
        )
    first = next(filter(is_run, paths))
    runs = [Run.load(path) for path in paths if is_run(path)]
    if others:
        found = (open_source(others[0], {}, bool(runs[0].tokenizer)), SourceConfig())
    elif recorded := source_of_run(runs[0]):
        found = recorded
    else:
        raise MpcacheError(f"What {first} was trained on is gone. Give a cache, a folder or a table too.")
    folder = Path(given.get("output") or named_after(first, "-compare"))
    if given["precision"] == "auto":
        given["precision"] = "fp32"
    return compare_runs(runs, *found, is_new=bool(others), path=folder, settings=given)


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
