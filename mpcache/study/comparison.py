"""`compare`: several heads and tunings on one or more caches, or finished runs on one dataset."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.config.inputs import SourceConfig
from mpcache.data.checks import refuse_skipped, report_skipped, require_validation
from mpcache.data.dataset import Dataset, Item, among_hashes
from mpcache.data.groups import are_related, group_key
from mpcache.data.images.workers import Decoders
from mpcache.data.scan import scan
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError, shortlist
from mpcache.heads import HEADS
from mpcache.model.opening import open_labelled, scored_row
from mpcache.model.torch_model import TorchModel
from mpcache.report.classes import changes
from mpcache.report.documents import REFERENCE, report_on
from mpcache.report.rows import ResultRow
from mpcache.runs.run import PAGE, REPORT_FILES, RESULTS_JSON, Run
from mpcache.runtime import files
from mpcache.runtime.devices import Hardware
from mpcache.runtime.outputs import FolderKind, claim
from mpcache.runtime.progress import log, silenced, warn
from mpcache.specs import Json, TextSpec
from mpcache.study.candidates import Candidate, hash_values
from mpcache.study.choosing import choose
from mpcache.study.folder import StudyFolder
from mpcache.study.probe_settings import probe_config, settings_for
from mpcache.study.study import Study
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

COMPARISON = FolderKind(
    "a comparison", record=RESULTS_JSON, keys=("task", "split", "results", "best"), names=REPORT_FILES
)
COMPARISON_OF_RUNS = replace(COMPARISON, noun="a comparison of runs", keys=("results", "best", "dataset"))
MAX_CACHES = 100
ASPECTS = {
    "images": lambda item: item.content,
    "labels": lambda item: (item.content, item.label),
    "splits": lambda item: (item.content, item.label, item.given_split),
    "groups": lambda item: (item.content, item.label, item.given_split, group_key(item)),
}
NO_VALIDATION = (
    "There is no validation split, so the best was chosen on the test split, and its figure is optimistic."
)


class Models(NamedTuple):
    """What a comparison trains on each cache."""

    heads: Sequence[str]
    heads_are_named: bool  # if so, one that a cache does not allow is an error; otherwise it is left out
    tunings: Sequence[str]  # each goes with the mp head
    seeds: range


def compare_caches(
    caches: list[Source], models: Models, settings: Json, path: Path, hardware: Hardware
) -> Json:
    folder = StudyFolder(path, COMPARISON, settings["force"])
    study = Study(hardware, folder, compares=True)
    datasets = _comparable_data(study, caches)
    candidates: list[Candidate] = []
    for cache, data, prefix in zip(caches, datasets, _prefixes(caches), strict=True):
        candidates += _candidates(cache, data, models, settings, prefix)
    is_balanced = bool(settings.get("balance"))
    repeated = [warning for data in datasets for warning in data.report_warnings(is_balanced)]
    warnings = list(dict.fromkeys(repeated))
    command = hash_values(settings, models.heads, models.tunings)

    with folder.claimed():
        folder.begin([candidate.name for candidate in candidates], command)
        for candidate in candidates:
            study.check(candidate)
        warn(warnings)
        for candidate in candidates:
            study.add(candidate)
        rows = list(study.rows.values())
        references = {str(cache): _reference(study, cache, settings) for cache in caches}
        results, report = report_on(rows, study.best(), warnings, references)
        folder.finish(report)
    return {"report": str(path / PAGE), "changes": None, **results}


def _candidates(
    cache: Source, data: TrainingData, models: Models, settings: Json, prefix: str
) -> Iterator[Candidate]:
    """The heads on the last block, then on each cached one (mp, unless heads are named), then tunings."""
    assert data.cache
    variants: list[Json] = []
    for head in models.heads:
        try:
            data.new_head(probe_config(cache, settings_for(head, settings)).train)
            variants.append(settings_for(head, settings))
        except MpcacheError as error:
            if models.heads_are_named:
                raise
            log.warning("%s is left out. %s", head, error)
    for block in data.cache.layout.block_numbers:
        for head in models.heads if models.heads_are_named else ["mp"]:
            variants.append(settings_for(head, settings) | {"blocks": block})
    variants += [settings | {"tune": tuning} for tuning in models.tunings]

    for variant in variants:
        # A solved head has no randomness, so only the first seed fits it.
        is_solved = HEADS[variant.get("head", "mp")].is_solved_with(None)
        seeds = models.seeds[:1] if is_solved else models.seeds
        for seed in seeds:
            config = probe_config(cache, variant | {"seed": seed})
            row = prefix + config.name
            yield Candidate(f"{row}-seed{seed}" if len(seeds) > 1 else row, cache, config, row)


def _reference(study: Study, cache: Source, settings: Json) -> ResultRow:
    """The linear probe on the cache's last block. If it has no row, it is solved and not saved."""
    for row in study.rows.values():
        if row.cache == str(cache) and row.run.head == REFERENCE and not row.run.blocks:
            return row
    data = study.inputs.cached(cache)
    config = probe_config(cache, settings_for(REFERENCE, settings)).train
    return ResultRow(str(cache), data.dataset, [Trainer(config, data, study.hardware).trial(with_test=True)])


def _prefixes(caches: list[Source]) -> list[str]:
    """What the names of each cache's runs start with."""
    stems = [files.named_after(cache.path, "").name for cache in caches]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    return [f"{stem}-" for stem in stems] if len(stems) > 1 else [""]


def _comparable_data(study: Study, caches: list[Source]) -> list[TrainingData]:
    """Results can be set side by side only for the same images, labels and splits."""
    if not 1 <= len(caches) <= MAX_CACHES:
        raise MpcacheError(f"compare takes from 1 to {MAX_CACHES} caches, not {len(caches)}.")
    if len({cache.path.resolve() for cache in caches}) < len(caches):
        raise MpcacheError("A cache is given twice. To repeat its trainings, use --seeds.")
    for cache in caches:
        files.require_cache_path(cache.path)
    datasets = [study.inputs.cached(cache) for cache in caches]
    for cache, other in zip(caches[1:], datasets[1:], strict=True):
        if difference := _difference(datasets[0].dataset, other.dataset):
            raise MpcacheError(
                f"{caches[0]} and {other.path} cannot be compared: their {difference}. "
                "Extract both from the same source."
            )
        study.inputs.hold_out_alike(cache, datasets[0].dataset)
    require_validation(datasets[0].dataset, caches[0])
    return [study.inputs.cached(cache) for cache in caches]


def _difference(first: Dataset, other: Dataset) -> str | None:
    for aspect, key in ASPECTS.items():
        ours = Counter(map(key, first.items))
        theirs = Counter(map(key, other.items))
        if odd := (ours - theirs) + (theirs - ours):
            paths = {item.path for item in first.items + other.items if key(item) in odd}
            return f"{aspect} differ ({shortlist(sorted(paths), 3)})"
    if (first.task, first.classes) != (other.task, other.classes):
        return f"targets differ ({shortlist(first.classes, 3)} against {shortlist(other.classes, 3)})"
    return None


def compare_runs(
    runs: list[Run], source: Source, config: SourceConfig, is_new: bool, path: Path, settings: Json
) -> Json:
    """Score the runs on a dataset, which `is_new` unless the first was trained on it. Nothing is trained."""
    _require_comparable(runs)
    with claim(path, COMPARISON_OF_RUNS, settings["force"]) as output:
        first = TorchModel(runs[0], settings["device"], settings["precision"])
        whole, cache = open_labelled(source, config, first)
        dataset, warnings = _held_out(whole, runs, first, unsplit="test" if is_new else "val")
        rows = []
        for run in runs:
            log.info("Scoring %s on %s.", run.path, source)
            model = TorchModel(run, settings["device"], settings["precision"])
            row, of_run = _quietly_scored(model, dataset, cache, config, whole.split("train"))
            warnings += [f"{run.path}: {warning}" for warning in of_run]
            rows.append(replace(row, cache=str(source)))
        split = "val" if dataset.split("val") else "test"
        if split == "test":
            warnings.append(NO_VALIDATION)
        classes = whole.classes if whole.task.has_classes else []
        best = choose(rows, classes, split=split)
        for row in rows:
            missing = row.missing_classes(classes)
            if len(missing) > len(best.missing_classes(classes)):
                reason = f"it cannot predict {shortlist(missing)}"
                warnings.append(f"{row.run.path} cannot be the best, since {reason}.")
        warn(warnings)
        changed = changes(rows[0], rows[-1], best.split or split)
        results, report = report_on(rows, best, warnings, dataset=str(source), changes=changed)
        output.write(report)
    return {"report": str(path / PAGE), **results}


def changes_since(old: Run, new: ResultRow, cache: Cache | None, device: str) -> Json:
    """What has changed since an earlier run, on those held-out images that it was not trained on."""
    _require_comparable([old, new.run])
    split = new.split or ""
    items = new.dataset.split(split)
    unseen = set(items) - _known_to([old], new.dataset.items)
    if not unseen:
        raise MpcacheError(f"It was trained on all the {split} {new.dataset.noun}, or on related ones.")
    new = new.on(split, unseen)
    row, _ = _quietly_scored(TorchModel(old, device), replace(new.dataset, skipped=[]), cache, SourceConfig())
    return changes(row, new, split)


def _known_to(runs: list[Run], items: list[Item]) -> set[Item]:
    """The images that a run was trained on and, outside the user's own held-out splits, their relatives."""
    seen = among_hashes(items, np.concatenate([run.trained_on for run in runs]))
    drawn = [item for item in items if item.given_split == "train"]
    return {*seen, *compress(drawn, are_related(drawn, seen))}


def _quietly_scored(
    model: TorchModel,
    dataset: Dataset,
    cache: Cache | None,
    config: SourceConfig,
    training: Sequence[Item] = (),
) -> tuple[ResultRow, list[str]]:
    usable = cache if cache and not model.cache_problem(cache) else None
    scored = {item.path for item in dataset.items}
    with silenced():  # the caller gives the warnings, with the run's name
        row, warnings = scored_row(
            model, dataset, usable, config, [i for i in training if i.path not in scored]
        )
    row.run.record.settings = row.run.record.settings | {"balance": False}  # all are judged by one measure
    return row, warnings


def _require_comparable(runs: list[Run]) -> None:
    if len({run.path.resolve() for run in runs}) < max(2, len(runs)):
        raise MpcacheError("compare takes two or more different runs. To score one, use `mpcache eval`.")
    first = runs[0]
    for other in runs[1:]:
        # Metrics that are means over the labels or the targets need the same ones.
        has_same_outputs = first.task.has_one_label or set(other.classes) == set(first.classes)
        if other.task != first.task or not has_same_outputs:
            raise MpcacheError(
                f"{first.path} and {other.path} cannot be compared: they predict different things."
            )
        if _text_columns(other) != _text_columns(first):
            raise MpcacheError(
                f"{first.path} and {other.path} read different inputs. Score each with `mpcache eval`."
            )


def _text_columns(run: Run) -> tuple[str, ...]:
    return run.backbone.preprocessing.columns if isinstance(run.backbone, TextSpec) else ()


def _held_out(
    dataset: Dataset, runs: list[Run], model: TorchModel, unsplit: str
) -> tuple[Dataset, list[str]]:
    """Keep the images to score, and return any warnings. Those that have no split go to `unsplit`.

    Where the source has no validation split, that is the training images which no run was trained on.
    """
    known = _known_to(runs, dataset.items)
    if dataset.split("val"):
        dataset = replace(dataset, items=[item for item in dataset.items if item.split != "train"])
    if not all(item.content for item in dataset.items):  # results are paired by the images' hashes
        with Decoders(None, model.is_accelerated) as decoders:
            dataset = scan(dataset, model.run.backbone.preprocessing, decoders, decodes=True)
        refuse_skipped(dataset, dataset.skipped, strict=False, any_left=bool(dataset.items))
        report_skipped(dataset.skipped)
    known |= _known_to(runs, dataset.items)
    is_seen = np.array([item in known for item in dataset.items])
    splits = {"train": "val", "": unsplit}
    unseen = compress(dataset.items, ~is_seen)
    kept = [item._replace(split=splits.get(item.split, item.split)) for item in unseen]
    if not kept:
        raise MpcacheError(
            f"The runs were trained on all these {dataset.noun}, or on related ones. Give other data too."
        )
    warnings = []
    if leaked := sum(item.split in ("val", "test") for item in compress(dataset.items, is_seen)):
        warnings.append(
            f"{leaked:,} validation or test {dataset.noun} are left out, since a run was trained on them, "
            "or on related ones."
        )
    return replace(dataset, items=kept, skipped=[]), warnings
