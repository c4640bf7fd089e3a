"""Scoring a trained model on labelled images, or on a cache of them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.config.choices import IMAGENET_SUBSETS
from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import SPLITS, Dataset, Item, Skipped
from mpcache.data.loader import Request
from mpcache.data.records import UNNAMED_LABEL
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.errors import MpcacheError, require_choice
from mpcache.evaluation.abstention import answered, require_usable_threshold
from mpcache.evaluation.matching import matched_labels, matched_values
from mpcache.evaluation.shifts import corruption_errors, restriction
from mpcache.files import StrPath, is_cache_path
from mpcache.inference.classifiers import BlockReader, Classifier, Outputs, classify_files
from mpcache.inference.labelled import leak_warnings, open_labelled, with_splits
from mpcache.progress import log, progress, warn
from mpcache.specs import LARGE_JPEG_PIXELS, Json

BATCH_OF_TOKENS, BATCH_OF_SUMMARIES = 32, 2048


def score_model(
    classifier: Classifier, source: Path, config: SourceConfig, split: str | None, restrict: str, strict: bool, min_confidence: float | None = None
) -> Json:
    task = classifier.task
    require_usable_threshold(min_confidence, task)
    cache, dataset = labelled_for(classifier, source, config)
    restricted_to, kept = restriction(restrict, dataset, classifier.classes)
    if restricted_to in IMAGENET_SUBSETS and _has_no_splits_of_its_own(dataset):
        dataset.items = [item._replace(split="test") for item in dataset.items]
    items = _chosen_items(dataset, split, source)
    targets, warnings = targets_for(classifier, dataset, items, config, source, kept)
    warnings += _decoding_warnings(classifier, cache)
    warn(warnings)  # before the long part

    skipped = list(dataset.skipped)
    seen, parts = [], []
    for positions, outputs in outputs_for(classifier, cache, dataset, items, skipped):
        seen += positions
        parts.append(task.outcomes(outputs.values[:, kept], targets[positions]))
    refuse_skipped(dataset.root, skipped, strict=strict, any_left=bool(seen))
    report_skipped(skipped)
    items = [items[position] for position in seen]
    warn(leaks := leak_warnings(dataset.reader, items, classifier.trained_on))

    outcomes, targets, splits = np.concatenate(parts), targets[seen], np.array([item.split for item in items])
    masks = {name: mask for name in SPLITS if (mask := splits == name).any()}
    by_target = {
        name: task.metrics_by_target(classifier.classes, outcomes[mask], targets[mask])
        for name, mask in masks.items()
    }
    is_wrong = outcomes["place"] > 0 if task.has_one_label else None
    above_threshold = None
    if min_confidence is not None:
        above_threshold = {
            name: answered(task.answers(outcomes[mask], targets[mask]), min_confidence)
            for name, mask in masks.items()
        }
    return {
        "metrics": {name: task.metrics(outcomes[mask], targets[mask]) for name, mask in masks.items()},
        "metrics_by_target": None if task.has_classes else by_target,
        "splits": {name: int(mask.sum()) for name, mask in masks.items()},
        "answered": above_threshold,
        "restricted_to": restricted_to,
        **corruption_errors(items, is_wrong),
        "warnings": warnings + leaks,
        "skipped": [skip._asdict() for skip in skipped],
    }


def labelled_for(classifier: Classifier, source: Path, config: SourceConfig) -> tuple[Cache | None, Dataset]:
    cache, dataset = open_labelled(
        source, config if is_cache_path(source) else _for_model(config, classifier)
    )
    if dataset.task != classifier.task:
        raise MpcacheError(f"{source} has {dataset.task} targets, and the model is for {classifier.task}.")
    return cache, dataset


def targets_for(
    classifier: Classifier,
    dataset: Dataset,
    items: list[Item],
    config: SourceConfig,
    source: Path,
    kept: Iterable[bool] = (),
) -> tuple[np.ndarray, list[str]]:
    """Return the items' targets, and any warnings. `kept` may restrict the model's classes."""
    if not classifier.task.has_classes:
        return matched_values(dataset, items, classifier.classes, config.label_column is not None, source), []
    classes = list(compress(classifier.classes, kept)) or classifier.classes
    return matched_labels(classifier.task, items, classes, config.label_case, source)


def outputs_for(
    classifier: Classifier, cache: Cache | None, dataset: Dataset, items: list[Item], skipped: list[Skipped]
) -> Iterator[tuple[list[int], Outputs]]:
    """Yield each batch's positions in `items` and its outputs. The cache is used if it suits the model."""
    if not (cache and _reads_cache(classifier, cache)):
        requests = [Request(item.path, item.content) for item in items]
        yield from classify_files(classifier, dataset.reader, requests, skipped)
        return
    if isinstance(classifier, BlockReader) and not classifier.takes_features:
        batches = classifier.from_blocks(cache, items)
    else:
        batches = _from_cache(classifier, cache, items)
    done = 0
    with progress("Scoring", len(items)) as advance:
        for outputs in batches:
            count = len(outputs.values)
            yield list(range(done, done + count)), outputs
            done += count
            advance(count)


def _reads_cache(classifier: Classifier, cache: Cache) -> bool:
    return classifier.takes_features or (
        isinstance(classifier, BlockReader) and classifier.can_start_in(cache)
    )


def _decoding_warnings(classifier: Classifier, cache: Cache | None) -> list[str]:
    if not (cache and _reads_cache(classifier, cache)):
        return []
    if cache.layout.backbone.preprocessing.decoding == classifier.backbone.preprocessing.decoding:
        return []
    return [
        f"{cache.path} and the model treat colour profiles, and JPEGs of over {LARGE_JPEG_PIXELS:,} pixels, "
        "differently. If you have such images, evaluate on the images for the model's exact figures."
    ]


def _for_model(config: SourceConfig, classifier: Classifier) -> SourceConfig:
    """Set the config to read the model's task and, for regression, the columns that it was trained on."""
    if (
        not classifier.task.has_classes
        and config.label_column is None
        and classifier.classes != [UNNAMED_LABEL]
    ):
        config = replace(config, label_column=",".join(classifier.classes))
    return replace(config, task=classifier.task.name)


def _has_no_splits_of_its_own(dataset: Dataset) -> bool:
    """Whether the source names no validation or test split. One that `extract` held out does not count."""
    return all(item.auto_split or item.split in ("", "train") for item in dataset.items)


def _chosen_items(dataset: Dataset, split: str | None, source: StrPath) -> list[Item]:
    if not dataset.items[0].split:
        log.info("%s has no splits, so all its images count as test, even any that were trained on.", source)
    elif split is None and all(item.auto_split for item in dataset.items):
        log.info("%s has only a held-out validation split, so only those images are scored.", source)
    items = with_splits(dataset.items)
    if split is None:
        return [item for item in items if item.split != "train"] or items
    require_choice("split", split, SPLITS)
    if chosen := [item for item in items if item.split == split]:
        return chosen
    raise MpcacheError(f"{source} has no {split} split. Leave out --split.")


def _from_cache(classifier: Classifier, cache: Cache, items: list[Item]) -> Iterator[Outputs]:
    if differing := cache.layout.backbone.conflicts_with(classifier.backbone):
        raise MpcacheError(
            f"{cache.path} holds other features than the model was trained on: its "
            f"{'; '.join(differing[:8])}. Give the images instead."
        )
    if classifier.reads_tokens:
        cache.require_tokens()
    rows, size = cache.catalog.rows(items), BATCH_OF_TOKENS if classifier.reads_tokens else BATCH_OF_SUMMARIES
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        tokens = cache.token_values(batch) if classifier.reads_tokens else None
        yield classifier.from_features(cache.gather("summary", batch), tokens)
