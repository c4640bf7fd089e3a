"""Several runs from one command: over seeds, numbers of shots, or a folder of VTAB-1k tasks."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Self

import xxhash

from mpcache import files
from mpcache.cache.formats import is_cache_path, store_at
from mpcache.data.formats import UnreadableImageError
from mpcache.data.image_files import checked_status
from mpcache.data.published import vtab
from mpcache.errors import MpcacheError, require_at_least, require_between, require_seed
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.following import setting_types
from mpcache.jobs.one_run import probe_once
from mpcache.jobs.recording import Model
from mpcache.jobs.setup import MAX_SEEDS
from mpcache.progress import log
from mpcache.ranks import Ranks
from mpcache.report import series_report
from mpcache.specs import Json, to_json
from mpcache.training.runs import RECORD, SERIES, Run

TRIALS_OF_SHOTS = 3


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
        groups = vtab.groups_of([task.name for task in self.tasks])
        ranks.on_first(lambda: _require_room(folder))
        source, rows = Path(arguments.get("source")), []
        for task, shots in product(self.tasks or [source], self.shots or [0]):
            own = arguments.changed(source=task, shots=shots or None, seeds=None)
            data, name = ranks.on_first(partial(_data_stamp, own)), task.name if self.tasks else ""
            prefix = f"{name}-" * bool(name) + f"{shots}shot-" * bool(shots)
            trials = [
                _trial(own.changed(seed=seed), model, folder / f"{prefix}seed{seed}", data, ranks)
                for seed in self.seeds
            ]
            rows.append(series_report.row_of(name or None, groups.get(name), shots or None, trials))
        results = {"head": model.head, "tuning": model.tuning, **series_report.results_of(rows)}
        ranks.on_first(lambda: _write(folder, series_report.documents(results)))
        return results


def _trial(arguments: Arguments, model: Model, path: Path, data: str, ranks: Ranks) -> Json:
    """A run that the same settings and files have already made is kept, even with --force."""
    settings = json.dumps(arguments.among(setting_types()), sort_keys=True)
    inputs = xxhash.xxh3_64_hexdigest((settings + data).encode())

    def finished() -> Json | None:
        record = Run.load(path).training if (path / RECORD).exists() else None
        if record and record["settings"].get("inputs") == inputs:
            log.info("Keeping %s.", path)
            return record
        if record and not arguments.get("force"):
            raise MpcacheError(
                f"{path} was made with other settings or files. Choose another output with -o, or replace "
                "such runs with --force."
            )
        if not (path.parent / SERIES).exists():
            _write(path.parent, {SERIES: b"{}\n"})
        return None

    if (summary := ranks.on_first(finished)) is None:
        log.info("Starting %s.", path)
        summary = probe_once(arguments, model, path, ranks, {"inputs": inputs})
    return summary | {"seed": arguments.get("seed"), "run": str(path)}


def _data_stamp(arguments: Arguments) -> str:
    """Changes with any image, label, split or weights file, without reading one."""
    source, stamp = Path(arguments.get("source")), xxhash.xxh3_64()
    paths = [Path(arguments.get("weights", "")), Path(arguments.get("init", "")) / RECORD]
    if is_cache_path(source):
        catalog = store_at(source).read_catalog()
        dataset = catalog.dataset
        stamp.update(json.dumps([to_json(catalog.layout), to_json(catalog.views)]).encode())
    else:
        dataset = arguments.source().read()
        paths += [dataset.root / item.path for item in dataset.items]
    for item in dataset.items:
        stamp.update(ascii((item.path, item.label, item.split, item.group, item.content)).encode())
    for path in paths:
        with suppress(OSError, UnreadableImageError):
            status = checked_status(path)
            stamp.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
    return stamp.hexdigest()


def _require_room(folder: Path) -> None:
    if folder.exists() and not (folder / SERIES).exists() and (folder.is_file() or any(folder.iterdir())):
        raise MpcacheError(f"{folder} exists, and is no series of runs. Choose another output with -o.")


def _write(folder: Path, contents: dict[str, bytes]) -> None:
    for name, content in contents.items():
        with files.scratch_beside(folder / name) as scratch:
            scratch.write_bytes(content)
            files.publish(scratch, folder / name)
