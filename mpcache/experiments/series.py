"""Several runs from one command: over seeds, numbers of shots, or a folder of VTAB-1k or SuperGLUE tasks."""

import os
import time
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Self

from mpcache import files
from mpcache.config.jobs import RECIPE_SETTINGS, ProbeConfig
from mpcache.data.published import vtab
from mpcache.errors import MpcacheError, require_seed, some_of
from mpcache.experiments.input_hashes import data_hash, hash_of, weights_hash
from mpcache.experiments.single_run import train_and_save
from mpcache.files import is_cache_path
from mpcache.overwriting import json_record
from mpcache.progress import log
from mpcache.ranks import Ranks
from mpcache.report import documents, series_report
from mpcache.runs.run import SERIES, Run
from mpcache.specs import RUN_RECORD, Json
from mpcache.text import superglue
from mpcache.version import __version__

SEEDS_FOR_A_CURVE = 3
UNFINISHED = documents.versioned_json({})
FINISHED_KEYS = {"head", "tuning", "mode", "results", "groups"}


@dataclass(frozen=True, kw_only=True)
class Series:
    tasks: list[Path]  # empty if the source is one dataset
    shots: list[int]  # empty for all images
    seeds: range

    @classmethod
    def of(cls, config: ProbeConfig) -> Self:
        source, shots, first = config.source, sorted(set(config.series.shots)), config.train.seed
        is_curve = len(shots) > 1 and "seed" not in config.requested
        count = config.series.seeds or (SEEDS_FOR_A_CURVE if is_curve else 1)
        require_seed(first + count - 1)
        tasks_in = superglue.tasks_in if config.train.reads_text else vtab.tasks_in
        tasks = tasks_in(source) if source.is_dir() and not is_cache_path(source) else []
        if tasks and len(shots) > 1:
            raise MpcacheError(f"{source} holds several tasks. Give one of them, or one number of --shots.")
        return cls(tasks=tasks, shots=shots, seeds=range(first, first + count))

    @property
    def is_one_run(self) -> bool:
        return not self.tasks and len(self.shots) < 2 and len(self.seeds) < 2

    def run(self, config: ProbeConfig, folder: Path, ranks: Ranks) -> Json:
        """Train each run that the folder lacks, and write the series' report there."""
        started = time.perf_counter()
        groups = {} if config.train.reads_text else vtab.groups_of([task.name for task in self.tasks])
        sources: dict[str | None, Path] = {task.name: task for task in self.tasks}
        if not sources:
            sources[None] = config.source  # one dataset, with no task name
        all_shots: list[int | None] = [*self.shots] or [None]
        names = {_run_name(*line) for line in product(sources, all_shots, self.seeds)}
        keeps_runs = ranks.on_first(lambda: _claim(folder, names, config.execution.force))
        rows = []
        try:
            for task, source in sources.items():
                data = ranks.on_first(partial(data_hash, config.with_settings(source=source)))
                for shots in all_shots:
                    own, trials = config.with_settings(source=source, shots=shots, seeds=None), []
                    for seed in self.seeds:
                        path = folder / _run_name(task, shots, seed)
                        trials.append(_trial(own.with_settings(seed=seed), path, data, keeps_runs, ranks))
                        if not keeps_runs:  # the old results hold until a run has been replaced
                            ranks.on_first(lambda: files.write_whole(folder / SERIES, UNFINISHED))
                        if len(trials) == 1 and own.train.refit:  # VTAB-1k's protocol searches once
                            own = _with_choices_of(trials[0], own)
                    rows.append(series_report.row_of(task, groups.get(task) if task else None, shots, trials))
        finally:
            if ranks.is_first and os.listdir(folder) == [SERIES]:  # it was refused before its first run
                files.remove(folder)
        results = {"head": config.train.head, "tuning": config.train.tune, **series_report.results_of(rows)}
        ranks.on_first(lambda: _write(folder, series_report.documents(results)))
        results["seconds"]["total"] = time.perf_counter() - started
        return results


def _with_choices_of(search: Json, config: ProbeConfig) -> ProbeConfig:
    """Replace each list of candidates by the one that an earlier run chose."""
    optimisation, tuning = config.train.optimisation, config.train.tuning
    choices, pruning, chosen = search["choices"], search["pruning"], Json()
    if len(optimisation.lr or optimisation.base_lr or ()) > 1:
        chosen |= {"lr": [choices["lr"]], "base_lr": None}
    if "blocks" in choices:
        chosen["blocks"] = choices["blocks"]
    if len(optimisation.weight_decay) > 1:
        chosen["weight_decay"] = [choices["weight_decay"]]
    if max(len(tuning.prune_tokens or ()), len(tuning.prune_segments or ())) > 1:
        chosen["prune_tokens"] = pruning["tokens"] / len(pruning["mask"]) or None
        chosen["prune_segments"] = pruning["segments"] / len(pruning["mask"][0]) or None
    return config.with_settings(**chosen)


def _run_name(task: str | None, shots: int | None, seed: int) -> str:
    return "-".join(filter(None, [task, f"{shots}shot" if shots else "", f"seed{seed}"]))


def _claim(folder: Path, names: set[str], force: bool) -> bool:
    """Take the folder for this series, and say whether its finished runs are kept.

    --force trains them again, unless the series was stopped: then the same command resumes it.
    """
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
    return not (force and is_finished)


def _trial(config: ProbeConfig, path: Path, data: str, keeps: bool, ranks: Ranks) -> Json:
    settings = {name: value for name, value in config.requested.items() if name in RECIPE_SETTINGS}
    inputs = hash_of(settings, data, weights_hash(config), __version__)

    def finished() -> Json | None:
        record = Run.load(path).training if keeps and (path / RUN_RECORD).exists() else None
        if record and record["settings"].get("inputs") == inputs:
            log.info("Keeping %s.", path)
            return record
        if record and not config.execution.force:
            raise MpcacheError(
                f"{path} was made with other settings or files. Remove it, choose another output with -o, "
                "or replace the series with --force."
            )
        return None

    if (summary := ranks.on_first(finished)) is None:
        log.info("Starting %s.", path)
        summary = train_and_save(config, path, ranks, inputs)
    return summary | {"seed": config.train.seed, "run": str(path)}


def _write(folder: Path, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        files.write_whole(folder / name, content)
