"""Scoring a trained model on labelled images, or on a cache of them."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.config.choices import IMAGENET_SUBSETS
from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.records import UNNAMED_LABEL
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.errors import MpcacheError, require_choice
from mpcache.evaluation.abstention import answered, require_usable_threshold
from mpcache.evaluation.matching import matched_labels, matched_values
from mpcache.evaluation.shifts import corruption_errors, restriction
from mpcache.files import StrPath, is_cache_path
from mpcache.inference.classifiers import Classifier
from mpcache.inference.labelled import leak_warnings, open_labelled, with_splits
from mpcache.inference.outputs import decoding_warnings, outputs_for
from mpcache.inference.texts import require_no_text, texts_for
from mpcache.progress import log, warn
from mpcache.specs import Json


def score_model(
    classifier: Classifier,
    source: Path,
    config: SourceConfig,
    split: str | None,
    restrict: str,
    strict: bool,
    min_confidence: float | None = None,
    text_column: str | None = None,
) -> Json:
    task = classifier.task
    require_usable_threshold(min_confidence, task)
    cache, dataset = labelled_for(classifier, source, config, text_column)
    restricted_to, kept = restriction(restrict, dataset, classifier.classes)
    if restricted_to in IMAGENET_SUBSETS and _has_no_splits_of_its_own(dataset):
        dataset.items = [item._replace(split="test") for item in dataset.items]
    items = _chosen_items(dataset, split, source)
    targets, warnings = targets_for(classifier, dataset, items, config, source, kept)
    warnings += decoding_warnings(classifier, cache)
    warn(warnings)  # before the long part

    skipped = list(dataset.skipped)
    seen, parts = [], []
    for positions, outputs in outputs_for(classifier, cache, dataset, items, skipped):
        seen += positions
        parts.append(task.outcomes(outputs.values[:, kept], targets[positions]))
    refuse_skipped(dataset.root, skipped, strict=strict, any_left=bool(seen))
    report_skipped(skipped)
    items = [items[position] for position in seen]
    warn(leaks := leak_warnings(dataset, items, classifier.trained_on))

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
        "metrics": {
            name: task.metrics(outcomes[mask], targets[mask])
            | dataset.own_figures(list(compress(items, mask)), outcomes[mask], classifier.classes)
            for name, mask in masks.items()
        },
        "metrics_by_target": None if task.has_classes else by_target,
        "splits": {name: int(mask.sum()) for name, mask in masks.items()},
        "answered": above_threshold,
        "restricted_to": restricted_to,
        **corruption_errors(items, is_wrong),
        "warnings": warnings + leaks,
        **({"input": "text"} if classifier.tokenizer else {}),
        "skipped": [skip._asdict() for skip in skipped],
    }


def labelled_for(
    classifier: Classifier, source: Path, config: SourceConfig, text_column: str | None = None
) -> tuple[Cache | None, Dataset]:
    if classifier.tokenizer:
        return None, texts_for(classifier, source, _for_model(config, classifier), text_column)
    require_no_text(source, text_column, config)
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
        log.info(
            "%s has no splits, so all its %s count as test, even any that were trained on.",
            source,
            dataset.noun,
        )
    elif split is None and all(item.auto_split for item in dataset.items):
        log.info("%s has only a held-out validation split, so only those images are scored.", source)
    items = with_splits(dataset.items)
    if split is None:
        return [item for item in items if item.split != "train"] or items
    require_choice("split", split, SPLITS)
    if chosen := [item for item in items if item.split == split]:
        return chosen
    raise MpcacheError(f"{source} has no {split} split. Leave out --split.")
