"""Comparing finished runs on one dataset. Nothing is trained, and the runs stay as they are."""

from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from mpcache import files
from mpcache.cache.reader import Cache
from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset, Item, Skipped, short_hashes
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.data.survey import survey
from mpcache.data.workers import Decoders
from mpcache.errors import MpcacheError
from mpcache.evaluation.scored import Scored
from mpcache.inference.outputs import decoding_warnings, outputs_for
from mpcache.inference.run_classifier import RunClassifier
from mpcache.inference.scoring import labelled_for, targets_for
from mpcache.overwriting import json_record, require_room_for_files
from mpcache.progress import log, warn
from mpcache.report import documents
from mpcache.report.rows import ResultRow, Trial, best_of, squared_errors
from mpcache.runs.run import Run, recorded_source
from mpcache.specs import Json, TextSpec
from mpcache.tasks.classification import UNKNOWN_CLASS
from mpcache.training.recording import figures_of

NEVER = -1e4  # the logit of a class that a run does not know
NO_VALIDATION = (
    "There is no validation split, so the best was chosen on the test split, and its figure is optimistic."
)


def compare_runs(
    paths: list[Path], given: Path | None, folder: Path, device: str, precision: str, force: bool
) -> Json:
    """Score the runs on the `given` dataset or, without one, on that of the first run."""
    runs = _comparable_runs(paths)
    if not (source := given or recorded_source(paths[0], runs[0])):
        raise MpcacheError(f"What {paths[0]} was trained on is gone. Give a cache, a folder or a table too.")
    with files.sole_writer(folder):
        _require_room(folder, force)
        settings = {} if given or files.is_cache_path(source) else runs[0].training["settings"]
        config = SourceConfig.build(settings)
        first, rows = RunClassifier(runs[0], device, precision), []
        cache, dataset = labelled_for(first, source, config)
        dataset, warnings = _held_out(dataset, runs, first, unsplit="test" if given else "val")
        for path, run in zip(paths, runs, strict=True):
            log.info("Scoring %s on %s.", path, source)
            trial, notes = _scored(
                path, RunClassifier(run, device, precision), cache, dataset, config, source
            )
            rows.append(ResultRow(str(source), dataset, [trial]))
            warnings += notes
        if dataset.split("val"):
            best = best_of(rows)
        else:
            best = min(
                rows, key=lambda row: squared_errors(row.best_trial.run, row.best_trial.splits["test"]).mean()
            )
            warnings.append(NO_VALIDATION)
        warn(warnings)
        table = [row.as_json(best=best) for row in rows]
        results = documents.results_of(table, table[rows.index(best)], best, warnings) | {
            "dataset": str(source)
        }
        _require_room(folder, force)  # files may have been put there meanwhile
        files.write_folder(folder, documents.documents(results, rows, best))
    return {"report": str(folder / documents.PAGE), **results}


def _comparable_runs(paths: list[Path]) -> list[Run]:
    if len({path.resolve() for path in paths}) < max(2, len(paths)):
        raise MpcacheError("compare takes two or more different runs. To score one, use `mpcache eval`.")
    first, *others = runs = list(map(Run.load, paths))
    for path, other in zip(paths[1:], others, strict=True):
        # Figures that are means over the labels or the targets need the same ones.
        if other.task != first.task or not (
            first.task.has_one_label or set(other.classes) == set(first.classes)
        ):
            raise MpcacheError(f"{paths[0]} and {path} cannot be compared: they predict different things.")
        if _text_columns(other) != _text_columns(first):
            raise MpcacheError(
                f"{paths[0]} and {path} read different inputs. Score each with `mpcache eval`."
            )
    return runs


def _text_columns(run: Run) -> tuple[str, ...]:
    return run.backbone.preprocessing.columns if isinstance(run.backbone, TextSpec) else ()


def _held_out(
    dataset: Dataset, runs: list[Run], classifier: RunClassifier, unsplit: str
) -> tuple[Dataset, list[str]]:
    """Keep the images to score, and return any warnings. Those that have no split go to `unsplit`.

    Where the source has no validation split, that is the training images which no run was trained on.
    """
    if dataset.split("val"):
        dataset.items = [item for item in dataset.items if item.split != "train"]
    if not all(item.content for item in dataset.items):  # results are paired by the images' hashes
        with Decoders(None, classifier.accelerated) as decoders:
            dataset = survey(dataset, classifier.backbone.preprocessing, decoders, decodes=True)
        refuse_skipped(dataset.root, dataset.skipped, strict=False, any_left=bool(dataset.items))
        report_skipped(dataset.skipped)
    is_seen = np.isin(
        short_hashes(item.content for item in dataset.items), np.concatenate([run.trained_on for run in runs])
    )
    splits = {"train": "val", "": unsplit}
    kept = [
        item._replace(split=splits.get(item.split, item.split)) for item in compress(dataset.items, ~is_seen)
    ]
    if not kept:
        raise MpcacheError(f"The runs were trained on all these {dataset.noun}. Give another dataset too.")
    leaked = sum(item.split in ("val", "test") for item in compress(dataset.items, is_seen))
    warning = f"{leaked:,} validation or test {dataset.noun} are left out, since a run was trained on them."
    return replace(dataset, items=kept), [warning] * bool(leaked)


def _scored(
    path: Path,
    classifier: RunClassifier,
    cache: Cache | None,
    dataset: Dataset,
    config: SourceConfig,
    source: Path,
) -> tuple[Trial, list[str]]:
    """Return a copy of the run whose record has this dataset's figures, and any warnings."""
    run, items = classifier.run, dataset.items
    targets, notes = targets_for(classifier, dataset, items, config, source)
    cache = cache if cache and classifier.can_read(cache) else None
    skipped: list[Skipped] = []
    batches = [one.values for _, one in outputs_for(classifier, cache, dataset, items, skipped)]
    refuse_skipped(dataset.root, skipped, strict=True, any_left=bool(batches))
    outputs = np.concatenate(batches)
    if run.task.has_one_label:
        run, outputs, targets = _with_unknown_classes(run, items, outputs, targets)
    names = np.array([item.split for item in items])
    splits = {
        name: Scored.of_served(run.task, outputs[names == name], targets[names == name], run.temperature)
        for name in dataset.split_sizes
    }
    facts = run.training | figures_of(splits, dataset, run.classes, run.temperature)
    facts["settings"] = facts["settings"] | {"balance": False}  # every run is judged by the same measure
    notes = [f"{path}: {note}" for note in notes + decoding_warnings(classifier, cache)]
    return Trial(str(path), replace(run, training=facts), splits), notes


def _with_unknown_classes(
    run: Run, items: list[Item], outputs: np.ndarray, targets: np.ndarray
) -> tuple[Run, np.ndarray, np.ndarray]:
    """Add the classes that only the dataset has, so that the report can name them."""
    unknown = {
        target: item.label
        for target, item in zip(targets.tolist(), items, strict=True)
        if target <= UNKNOWN_CLASS
    }
    return (
        replace(run, classes=run.classes + [unknown[target] for target in sorted(unknown, reverse=True)]),
        np.pad(outputs, [(0, 0), (0, len(unknown))], constant_values=NEVER),
        np.where(targets > UNKNOWN_CLASS, targets, len(run.classes) + UNKNOWN_CLASS - targets),
    )


def _require_room(folder: Path, force: bool) -> None:
    record = json_record(folder / documents.RESULTS_JSON, ("results", "best", "dataset"))
    require_room_for_files(folder, force, "a comparison of runs", documents.NAMES, bool(record))
