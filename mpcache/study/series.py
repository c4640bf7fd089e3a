"""Several runs from one command: over seeds, numbers of shots, or the tasks of a benchmark."""

import time
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Self

from mpcache.config.jobs import ProbeConfig
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError, require_seed
from mpcache.papers import series_report
from mpcache.papers.benchmarks import benchmark_tasks
from mpcache.runs.run import PAGE, RESULTS_CSV, SERIES, Run
from mpcache.runtime.devices import Hardware
from mpcache.runtime.outputs import FolderKind
from mpcache.specs import Json
from mpcache.study.candidates import Candidate, hash_values
from mpcache.study.folder import StudyFolder
from mpcache.study.study import Study
from mpcache.training.fitting import Listener

SEEDS_FOR_A_CURVE = 3
SERIES_FOLDER = FolderKind(
    "a series",
    record=SERIES,
    keys=("head", "tuning", "mode", "results", "groups"),
    names=(SERIES, PAGE, RESULTS_CSV),
)


@dataclass(frozen=True)
class Series:
    config: ProbeConfig
    sources: dict[str | None, Source]  # by the name of their task; a single dataset has none
    shots: list[int | None]  # None is all the images
    seeds: range

    @classmethod
    def of(cls, source: Source, config: ProbeConfig) -> Self:
        shots = sorted(set(config.series.shots))
        is_curve = len(shots) > 1 and "seed" not in config.requested
        count = config.series.seeds or (SEEDS_FOR_A_CURVE if is_curve else 1)
        seeds = range(config.train.seed, config.train.seed + count)
        require_seed(seeds[-1])
        tasks: dict[str | None, Source] = {task.path.name: task for task in benchmark_tasks(source)}
        if tasks and len(shots) > 1:
            raise MpcacheError(f"{source} holds several tasks. Give one of them, or one number of --shots.")
        return cls(config, tasks or {None: source}, [*shots] or [None], seeds)

    @property
    def is_one_run(self) -> bool:
        return None in self.sources and len(self.shots) == len(self.seeds) == 1

    def run(self, path: Path, hardware: Hardware, listener: Listener | None) -> Json:
        """Train each run that the folder lacks, and write the series' report there."""
        started = time.perf_counter()
        ranks = hardware.ranks
        groups = series_report.task_groups(self.sources)
        folder = StudyFolder(path, SERIES_FOLDER, self.config.execution.force)
        study = Study(hardware, folder, listener=listener)
        names = [_run_name(*parts) for parts in product(self.sources, self.shots, self.seeds)]
        with ranks.entered_on_first(folder.claimed()):
            ranks.on_first(lambda: folder.begin(names, hash_values(self.config.requested)))
            rows = [
                series_report.make_row(task, groups.get(task or ""), shots, self._runs(study, task, shots))
                for task, shots in product(self.sources, self.shots)
            ]
            train = self.config.train
            results = {"head": train.head, "tuning": train.tune, **series_report.summarise(rows)}
            ranks.on_first(lambda: folder.finish(series_report.documents(results)))
        results["seconds"]["total"] = time.perf_counter() - started
        return results

    def _runs(self, study: Study, task: str | None, shots: int | None) -> list[Run]:
        config = self.config.with_settings(shots=shots, seeds=None)
        runs = []
        for seed in self.seeds:
            name = _run_name(task, shots, seed)
            run = study.add(Candidate(name, self.sources[task], config.with_settings(seed=seed)))
            assert run
            runs.append(replace(run, weights={}, embedded_backbone=None))  # only their records are needed
            if len(runs) == 1 and config.train.refit:  # VTAB-1k's protocol searches once
                config = _with_choices(config, run)
        return runs


def _with_choices(config: ProbeConfig, run: Run) -> ProbeConfig:
    """Replace each list of candidates by the one that an earlier run chose."""
    optimisation = config.train.optimisation
    tuning = config.train.tuning
    choices = run.record.choices
    chosen = Json()
    if len(optimisation.lr or optimisation.base_lr or ()) > 1:
        chosen |= {"lr": [choices["lr"]], "base_lr": None}
    if "blocks" in choices:
        chosen["blocks"] = choices["blocks"]
    if len(optimisation.weight_decay) > 1:
        chosen["weight_decay"] = [choices["weight_decay"]]
    pruning = run.record.pruning
    if pruning and max(len(tuning.prune_tokens or ()), len(tuning.prune_segments or ())) > 1:
        chosen["prune_tokens"] = pruning["tokens"] / len(pruning["mask"]) or None
        chosen["prune_segments"] = pruning["segments"] / len(pruning["mask"][0]) or None
    return config.with_settings(**chosen)


def _run_name(task: str | None, shots: int | None, seed: int) -> str:
    return "-".join(filter(None, [task, f"{shots}shot" if shots else "", f"seed{seed}"]))
