"""Training several heads on one or more caches, and choosing the best on validation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mpcache import files
from mpcache.config.training import TrainConfig
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError
from mpcache.overwriting import foreign_files, json_record, refuse_to_delete, require_replaceable
from mpcache.progress import log, warn
from mpcache.report import documents
from mpcache.report.rows import ResultRow, Trial, best_of
from mpcache.runs.run import RUN_FILES
from mpcache.specs import RUN_RECORD, Json
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

REFERENCE = "linear"  # every row is measured against this head, on the same cache


class Comparison:
    """Trains several heads on each cache. It checks them all before it trains any.

    A head that a cache does not allow is an error if `heads_are_named`, and is otherwise left out.
    """

    def __init__(
        self,
        config: TrainConfig,
        datasets: list[TrainingData],
        hardware: Hardware,
        heads: Sequence[str],
        heads_are_named: bool,
        seeds: range,
    ) -> None:
        self.entries = []
        for data, prefix in zip(datasets, _prefixes([data.path for data in datasets]), strict=True):
            names = [
                name for name in heads if _is_possible(replace(config, head=name), data, heads_are_named)
            ]
            trainer = Trainer(
                config, data, hardware, heads=list(dict.fromkeys([REFERENCE, *names])), seeds=seeds
            )
            self.entries.append((trainer, names, prefix))
        self.warnings = list(
            dict.fromkeys(warning for data in datasets for warning in data.report_warnings())
        )

    def run(self, folder: Path, force: bool) -> Json:
        """Save each run, and the report, in that folder."""
        warn(self.warnings)
        with files.sole_writer(folder):
            _require_room(folder, force)
            with files.scratch_beside(folder) as scratch:
                scratch.mkdir()
                pairs = [pair for entry in self.entries for pair in _train_rows(*entry, folder, scratch)]
                rows = [row for row, _ in pairs]
                best = best_of(rows)
                table = [row.as_json(reference, best) for row, reference in pairs]
                results = documents.results_of(table, table[rows.index(best)], best, self.warnings)
                for name, content in documents.documents(results, rows, best).items():
                    (scratch / name).write_bytes(content)
                _require_room(folder, force)  # files may have been put there meanwhile
                files.publish(scratch, folder)
        return {"report": str(folder / documents.PAGE), **results}


def _is_possible(config: TrainConfig, data: TrainingData, is_required: bool) -> bool:
    try:
        data.new_head(config, config.seed)
    except MpcacheError as error:
        if is_required:
            raise
        log.warning("%s is left out. %s", config.head, error)
        return False
    return True


def _train_rows(
    trainer: Trainer, names: list[str], prefix: str, folder: Path, scratch: Path
) -> list[tuple[ResultRow, ResultRow]]:
    """Each head's row, with the row to measure it against. The runs are saved in `scratch`."""
    log.info("Comparing on %s.", trainer.data.path)
    results, rows = trainer.train(), {}
    for head in {REFERENCE, *names}:
        own, trials = [result for result in results if result.run.head == head], []
        for run, splits in own:
            name = f"{prefix}{head}-seed{run.training['settings']['seed']}" if len(own) > 1 else prefix + head
            trials.append(Trial(str(folder / name), run, splits))
            if head in names:
                run.save(scratch / name)
        rows[head] = ResultRow(str(trainer.data.path), trainer.data.dataset, trials)
    return [(rows[head], rows[REFERENCE]) for head in names]


def _prefixes(caches: list[Path]) -> list[str]:
    """What the names of each cache's runs start with."""
    stems = [files.named_after(cache, "").name for cache in caches]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    return [f"{stem}-" for stem in stems] if len(stems) > 1 else [""]


def _require_room(path: Path, force: bool) -> None:
    """--force replaces a comparison, and nothing that someone has put into it."""
    require_replaceable(path, force, "a comparison", lambda folder: bool(_runs_in(folder)))
    ours = {*documents.NAMES, *(f"{run}/{name}" for run in _runs_in(path) for name in RUN_FILES)}
    refuse_to_delete(path, foreign_files(path, ours.__contains__))


def _runs_in(comparison: Path) -> set[str]:
    record = json_record(comparison / documents.RESULTS_JSON, ("task", "split", "results", "best"))
    if record is None or (comparison / RUN_RECORD).exists():  # a run has results too
        return set()
    documents.require_known_format(comparison / documents.RESULTS_JSON, record)
    try:
        return {Path(trial["run"]).name for row in record["results"] for trial in row["seeds"]}
    except (KeyError, TypeError):
        return set()
