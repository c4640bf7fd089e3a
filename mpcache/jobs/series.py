"""Several runs from one command: over seeds, numbers of shots, or a folder of VTAB-1k tasks."""

import os
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Self

from mpcache import files
from mpcache.cache.formats import is_cache_path
from mpcache.data.published import vtab
from mpcache.errors import MpcacheError, require_at_least, require_between, require_seed, some_of
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.following import setting_types
from mpcache.jobs.one_run import probe_once
from mpcache.jobs.recording import Model
from mpcache.jobs.setup import MAX_SEEDS
from mpcache.jobs.stamps import data_stamp, stamp, weights_stamp
from mpcache.overwriting import json_record
from mpcache.progress import log
from mpcache.ranks import Ranks
from mpcache.report import documents, series_report
from mpcache.specs import RUN_RECORD, Json
from mpcache.training.runs import SERIES, Run
from mpcache.version import __version__

TRIALS_OF_SHOTS = 3
UNFINISHED = documents.versioned_json({})
FINISHED_KEYS = {"head", "tuning", "mode", "results", "groups"}


@dataclass(frozen=True, kw_only=True)
class Series:
    tasks: list[Path]  # empty if the source is one dataset
    shots: list[int]  # empty for all images
    seeds: range

    @classmethod
    def of(cls, arguments: Arguments) -> Self:
        source, shots = Path(arguments.get("source")), arguments.get("shots", [])
        shots = sorted(set(shots)) if isinstance(shots, list) else [shots]
        require_at_least(1, shots=min(shots, default=None))
        is_curve = len(shots) > 1 and arguments.get("seed") is None
        first, count = arguments.get("seed", 0), arguments.get("seeds", TRIALS_OF_SHOTS if is_curve else 1)
        require_between(1, MAX_SEEDS, seeds=count)
        require_seed(first + count - 1)
        tasks = vtab.tasks_in(source) if source.is_dir() and not is_cache_path(source) else []
        if tasks and len(shots) > 1:
            raise MpcacheError(f"{source} holds several tasks. Give one of them, or one number of --shots.")
        return cls(tasks=tasks, shots=shots, seeds=range(first, first + count))

    @property
    def is_one_run(self) -> bool:
        return not self.tasks and len(self.shots) < 2 and len(self.seeds) < 2

    def run(self, arguments: Arguments, model: Model, folder: Path, ranks: Ranks) -> Json:
        groups, source = vtab.groups_of([task.name for task in self.tasks]), Path(arguments.get("source"))
        tasks = {task.name: task for task in self.tasks} or {"": source}
        lines = list(product(tasks, self.shots or [0]))
        names = {_run_name(*line, seed) for line in lines for seed in self.seeds}
        keeps_runs = ranks.on_first(lambda: _claim(folder, names, arguments.get("force")))
        rows, data_of = [], cache(lambda task: data_stamp(arguments.changed(source=tasks[task])))
        try:
            for task, shots in lines:
                own = arguments.changed(source=tasks[task], shots=shots or None, seeds=None)
                data, trials = ranks.on_first(partial(data_of, task)), []
                for seed in self.seeds:
                    path = folder / _run_name(task, shots, seed)
                    trials.append(_trial(own.changed(seed=seed), model, path, data, keeps_runs, ranks))
                    if len(trials) == 1 and own.get("refit"):  # VTAB-1k's protocol searches once
                        own = _with_choices_of(trials[0], own)
                rows.append(series_report.row_of(task or None, groups.get(task), shots or None, trials))
        finally:
            if ranks.is_first and os.listdir(folder) == [SERIES]:  # refused before its first run
                files.remove(folder)
        results = {"head": model.head, "tuning": model.tuning, **series_report.results_of(rows)}
        ranks.on_first(lambda: _write(folder, series_report.documents(results)))
        return results


def _with_choices_of(search: Json, arguments: Arguments) -> Arguments:
    """Replace each list of candidates by the one that an earlier run chose."""
    choices, pruning, chosen = search["choices"], search["pruning"], Json()

    def is_list(name: str) -> bool:
        return len(arguments.numbers(name) or ()) > 1

    if "lr" in choices and (is_list("lr") or is_list("base_lr")):
        chosen |= {"lr": [choices["lr"]], "base_lr": None}
    if "weight_decay" in choices and is_list("weight_decay"):
        chosen["weight_decay"] = [choices["weight_decay"]]
    if pruning and (is_list("prune_tokens") or is_list("prune_segments")):
        chosen["prune_tokens"] = pruning["tokens"] / len(pruning["mask"]) or None
        chosen["prune_segments"] = pruning["segments"] / len(pruning["mask"][0]) or None
    return arguments.changed(**chosen)


def _run_name(task: str, shots: int, seed: int) -> str:
    return f"{task}-" * bool(task) + f"{shots}shot-" * bool(shots) + f"seed{seed}"


def _claim(folder: Path, names: set[str], force: bool) -> bool:
    """Whether runs that are up to date stay. With --force they do only in a series that was stopped."""
    if files.is_vacant(folder):
        files.write_whole(folder / SERIES, UNFINISHED)
    record = json_record(folder / SERIES, ())
    is_finished = record is not None and record.keys() >= FINISHED_KEYS
    # The first release marked an unfinished series with an empty object, which any tool may have written.
    has_other_files = (folder / documents.RESULTS_CSV).exists() or (folder / documents.PAGE).exists()
    is_ours = is_finished or record == {"format_version": documents.FORMAT_VERSION}
    if record is None or not (is_ours or (record == {} and not has_other_files)):
        raise MpcacheError(f"{folder} exists, and is no series of runs. Choose another output with -o.")
    documents.require_known_format(folder / SERIES, record)
    others = sorted({record.parent.name for record in folder.glob(f"[!.]*/{RUN_RECORD}")} - names)
    if others and not force:
        raise MpcacheError(
            f"{folder} holds a series with other runs: {some_of(others, 3)}. Choose another output with -o, "
            "or replace its report with --force."
        )
    is_redone = force and is_finished
    if is_redone:
        files.write_whole(folder / SERIES, UNFINISHED)
    return not is_redone


def _trial(arguments: Arguments, model: Model, path: Path, data: str, keeps: bool, ranks: Ranks) -> Json:
    inputs = stamp(arguments.among(setting_types()), data, weights_stamp(arguments), __version__)

    def finished() -> Json | None:
        record = Run.load(path).training if keeps and (path / RUN_RECORD).exists() else None
        if record and record["settings"].get("inputs") == inputs:
            log.info("Keeping %s.", path)
            return record
        if record and not arguments.get("force"):
            raise MpcacheError(
                f"{path} was made with other settings or files. Remove it, choose another output with -o, "
                "or replace the series with --force."
            )
        return None

    if (summary := ranks.on_first(finished)) is None:
        log.info("Starting %s.", path)
        summary = probe_once(arguments, model, path, ranks, {"inputs": inputs})
    return summary | {"seed": arguments.get("seed"), "run": str(path)}


def _write(folder: Path, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        files.write_whole(folder / name, content)
