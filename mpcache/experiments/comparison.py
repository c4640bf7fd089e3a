"""Training several models on one or more caches, and choosing the best on validation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mpcache import files
from mpcache.config.training import TrainConfig
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError
from mpcache.experiments.probe_settings import probe_config
from mpcache.experiments.serving_cost import ServingCosts
from mpcache.experiments.single_run import load_data
from mpcache.overwriting import foreign_files, json_record, refuse_to_delete, require_replaceable
from mpcache.progress import log, warn
from mpcache.report import documents
from mpcache.report.rows import ResultRow, Trial, best_of
from mpcache.runs.run import RUN_FILES
from mpcache.specs import RUN_RECORD, Json
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

REFERENCE = "linear"  # every row is measured against this head, on the last block of the same cache


class Models(NamedTuple):
    """What a comparison trains on each cache."""

    heads: Sequence[str]
    heads_are_named: bool  # if so, one that a cache does not allow is an error; otherwise it is left out
    tunings: Sequence[str]  # each goes with the mp head
    seeds: range


class _Rows(NamedTuple):
    """The trainers of some rows, and each row's name by its head."""

    trainers: list[Trainer]
    names: dict[str, str]


class Comparison:
    """Trains several models on each cache. It checks them all before it trains any."""

    def __init__(
        self, settings: Json, datasets: list[TrainingData], hardware: Hardware, models: Models
    ) -> None:
        self.settings, self.hardware, self.models = settings, hardware, models
        self.planned = {
            prefix: [*self._frozen_rows(data), *self._tuned_rows(data)]
            for data, prefix in zip(datasets, _prefixes([data.path for data in datasets]), strict=True)
        }
        self.warnings = list(
            dict.fromkeys(
                warning
                for data in datasets
                for warning in data.report_warnings(bool(settings.get("balance")))
            )
        )
        self.costs = ServingCosts(hardware.device)

    def run(self, folder: Path, force: bool) -> Json:
        """Save each run, and the report, in that folder."""
        warn(self.warnings)
        with files.sole_writer(folder):
            _require_room(folder, force)
            with files.scratch_beside(folder) as scratch:
                scratch.mkdir()
                pairs = [pair for prefix in self.planned for pair in self._train(prefix, folder, scratch)]
                results, pages = report_of(pairs, best_of([row for row, _ in pairs]), self.warnings)
                for name, content in pages.items():
                    (scratch / name).write_bytes(content)
                _require_room(folder, force)  # files may have been put there meanwhile
                files.publish(scratch, folder)
        return {"report": str(folder / documents.PAGE), **results}

    def _frozen_rows(self, data: TrainingData) -> Iterator[_Rows]:
        """The heads on the last block, and then on each cached one: mp, unless heads are named."""
        assert data.cache
        config, (heads, are_named, _, seeds) = (
            TrainConfig.build(self.settings | {"from_block": None}),
            self.models,
        )
        names = [name for name in heads if _is_possible(replace(config, head=name), data, are_named)]
        trainer = Trainer(
            config, data, self.hardware, heads=list(dict.fromkeys([REFERENCE, *names])), seeds=seeds
        )
        yield _Rows([trainer], {name: name for name in names})
        if names := list(heads if are_named else ["mp"]):
            for block in data.cache.layout.block_numbers:
                trainer = Trainer(
                    replace(config, blocks=(block,)), data, self.hardware, heads=names, seeds=seeds
                )
                yield _Rows([trainer], {name: f"{name}-block{block}" for name in names})

    def _tuned_rows(self, data: TrainingData) -> Iterator[_Rows]:
        for tuning in self.models.tunings:
            given = self.settings | {"source": str(data.path), "tune": tuning}
            configs = [probe_config(given | {"seed": seed}) for seed in self.models.seeds]
            trainers = [Trainer(one.train, load_data(one, self.hardware), self.hardware) for one in configs]
            yield _Rows(trainers, {"mp": configs[0].name})

    def _train(self, prefix: str, folder: Path, scratch: Path) -> Iterator[tuple[ResultRow, ResultRow]]:
        """Yield one cache's rows, each with the row to measure it against. The runs go into `scratch`."""
        data, reference = self.planned[prefix][0].trainers[0].data, None
        log.info("Comparing on %s.", data.path)
        for trainers, names in self.planned[prefix]:
            results = [result for trainer in trainers for result in trainer.train(with_untuned=False)]
            rows = {}
            for head in {result.run.head for result in results}:
                own, trials = [result for result in results if result.run.head == head], []
                for run, splits in own:
                    seed = f"-seed{run.training['settings']['seed']}" if len(own) > 1 else ""
                    name = prefix + names.get(head, head) + seed
                    trials.append(Trial(str(folder / name), run, splits))
                    if head in names:
                        run.training.update(self.costs.of(run))
                        run.save(scratch / name)
                rows[head] = ResultRow(str(data.path), data.dataset, trials)
            reference = reference or rows[REFERENCE]
            yield from ((rows[head], reference) for head in names)


def report_of(
    pairs: list[tuple[ResultRow, ResultRow]], best: ResultRow, warnings: list[str], more: Json | None = None
) -> tuple[Json, dict[str, bytes]]:
    """The results and the report's files, for rows that are each paired with their reference."""
    rows = [row for row, _ in pairs]
    table = [row.as_json(reference, best) for row, reference in pairs]
    results = documents.results_of(table, table[rows.index(best)], best, warnings) | (more or {})
    return results, documents.documents(results, rows, best)


def _is_possible(config: TrainConfig, data: TrainingData, is_required: bool) -> bool:
    try:
        data.new_head(config, config.seed)
    except MpcacheError as error:
        if is_required:
            raise
        log.warning("%s is left out. %s", config.head, error)
        return False
    return True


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
    # A run has results too, and a comparison of finished runs does not own those.
    if record is None or (comparison / RUN_RECORD).exists() or "dataset" in record:
        return set()
    documents.require_known_format(comparison / documents.RESULTS_JSON, record)
    try:
        return {Path(trial["run"]).name for row in record["results"] for trial in row["seeds"]}
    except (KeyError, TypeError):
        return set()
