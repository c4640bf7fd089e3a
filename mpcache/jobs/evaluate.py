"""A trained model on labelled images, or on a cache of them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from mpcache.cache.layout import feature_fingerprint
from mpcache.cache.reader import Cache
from mpcache.choices import IMAGENET_SUBSETS
from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.loader import Request
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.data.sources import Source
from mpcache.data.table_rows import UNNAMED_LABEL
from mpcache.errors import MpcacheError, require_choice
from mpcache.files import StrPath
from mpcache.isolation import isolated
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.classifiers import Classifier, classify_files, open_classifier
from mpcache.jobs.held_out import leak_warnings, open_labelled, with_splits
from mpcache.jobs.matching import matched_labels, matched_values
from mpcache.jobs.shifts import corruption_errors, restriction
from mpcache.progress import log, warn
from mpcache.specs import CLASSIFICATION, REGRESSION, Json, differences
from mpcache.training.metrics import metrics_by_target, metrics_of, outcomes_of

CACHED_BATCH = 32


@isolated
def evaluate(
    model: StrPath,
    source: StrPath,
    *,
    split: str | None = None,
    restrict: str = "auto",
    root: StrPath | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    decimal_mark: str | None = None,
    label_case: str | None = None,
    device: str = "auto",
    precision: str = "fp32",
    strict: bool = False,
) -> Json:
    """Accuracy on the validation and test splits, or on `split`. Classes are matched by name.

    Images in a source that has no splits count as its test split.
    """
    arguments = Arguments(locals())
    classifier = open_classifier(Path(model), device, precision)
    task = classifier.task
    cache, dataset = open_labelled(arguments, _labelled_like(classifier, arguments.source()))
    if dataset.task != task:
        raise MpcacheError(f"{source} has {dataset.task} targets, and {model} is a {task} model.")
    restricted_to, kept = restriction(restrict, dataset, classifier.classes)
    if restricted_to in IMAGENET_SUBSETS and _has_no_splits_of_its_own(dataset):
        dataset.items = [item._replace(split="test") for item in dataset.items]
    items = _chosen_items(dataset, split, source)
    warnings: list[str] = []
    if task == REGRESSION:
        targets = matched_values(dataset, items, classifier.classes, label_column is not None, source)
    else:
        classes = list(compress(classifier.classes, kept)) or classifier.classes
        targets, warnings = matched_labels(task, items, classes, label_case or "error", source)
    warn(warnings)  # before the long part

    skipped = list(dataset.skipped)
    if cache and classifier.takes_features:
        batches = _from_cache(classifier, cache, items)
    else:
        batches = classify_files(
            classifier, dataset.root, [Request(i.path, i.content) for i in items], skipped
        )
    seen, parts = [], []
    for positions, outputs in batches:
        seen += positions
        parts.append(outcomes_of(task, outputs[:, kept], targets[positions]))
    refuse_skipped(dataset.root, skipped, strict=strict, any_left=bool(seen))
    report_skipped(skipped)
    items = [items[position] for position in seen]
    warn(leaks := leak_warnings(dataset.root, items, classifier.trained_on))

    outcomes, targets, splits = np.concatenate(parts), targets[seen], np.array([item.split for item in items])
    masks = {name: mask for name in SPLITS if (mask := splits == name).any()}
    by_target = {
        name: metrics_by_target(classifier.classes, outcomes[mask], targets[mask])
        for name, mask in masks.items()
        if task == REGRESSION
    }
    is_wrong = outcomes["place"] > 0 if task == CLASSIFICATION else None
    return {
        "metrics": {name: metrics_of(task, outcomes[mask], targets[mask]) for name, mask in masks.items()},
        "metrics_by_target": by_target if task == REGRESSION else None,
        "splits": {name: int(mask.sum()) for name, mask in masks.items()},
        "restricted_to": restricted_to,
        **corruption_errors(items, is_wrong),
        "warnings": warnings + leaks,
        "skipped": [skip._asdict() for skip in skipped],
    }


def _labelled_like(classifier: Classifier, source: Source) -> Source:
    """A regression model knows the columns that it learned from."""
    if (
        classifier.task == REGRESSION
        and source.columns.label is None
        and classifier.classes != [UNNAMED_LABEL]
    ):
        source = replace(source, columns=replace(source.columns, label=",".join(classifier.classes)))
    return replace(source, task=classifier.task)


def _has_no_splits_of_its_own(dataset: Dataset) -> bool:
    """Whatever `extract` has carved."""
    return all(item.carved or item.split in ("", "train") for item in dataset.items)


def _chosen_items(dataset: Dataset, split: str | None, source: StrPath) -> list[Item]:
    if not dataset.items[0].split:
        log.info("%s has no splits, so all its images count as test, even any that were trained on.", source)
    elif split is None and all(item.carved for item in dataset.items):
        log.info("%s has no splits but a carved one, and only its val images are scored.", source)
    items = with_splits(dataset.items)
    if split is None:
        return [item for item in items if item.split != "train"] or items
    require_choice("split", split, SPLITS)
    if chosen := [item for item in items if item.split == split]:
        return chosen
    raise MpcacheError(f"{source} has no {split} split. Leave out --split.")


def _from_cache(
    classifier: Classifier, cache: Cache, items: list[Item]
) -> Iterator[tuple[list[int], np.ndarray]]:
    if differing := differences(*map(feature_fingerprint, (cache.layout.backbone, classifier.backbone))):
        raise MpcacheError(
            f"{cache.path} holds other features than the model was trained on: its "
            f"{'; '.join(differing[:8])}. Evaluate on the images instead."
        )
    if classifier.reads_tokens:
        cache.require_tokens()
    rows = cache.catalog.rows(items)
    for start in range(0, len(rows), CACHED_BATCH):
        batch = rows[start : start + CACHED_BATCH]
        tokens = cache.token_values(batch) if classifier.reads_tokens else None
        yield (
            list(range(start, start + len(batch))),
            classifier.from_features(cache.gather("summary", batch), tokens),
        )
