"""A trained model on labelled images, or on a cache of them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from mpcache.cache.formats import is_cache_path
from mpcache.cache.layout import feature_fingerprint
from mpcache.cache.reader import Cache
from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.loader import Request
from mpcache.data.sources import Source
from mpcache.data.survey import refuse_skipped, report_skipped
from mpcache.data.table_rows import UNNAMED_LABEL
from mpcache.data.targets import Targets, label_of, names_in
from mpcache.errors import MpcacheError, require_choice, some_of
from mpcache.files import StrPath
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.classifiers import Classifier, classify_files, open_classifier
from mpcache.jobs.held_out import dataset_of, leak_warnings, with_splits
from mpcache.jobs.shifts import SUBSETS, corruption_errors, restriction
from mpcache.progress import log
from mpcache.specs import CLASSIFICATION, MULTILABEL, REGRESSION, Json, differences
from mpcache.training.metrics import metrics_of, outcomes_of

CACHED_BATCH = 32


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
    cache = Cache(Path(source)) if is_cache_path(Path(source)) else None
    dataset = (
        dataset_of(cache, arguments.get("root"))
        if cache
        else _labelled_like(classifier, arguments.source()).read()
    )
    if dataset.task != task:
        raise MpcacheError(f"{source} has {dataset.task} targets, and {model} is a {task} model.")
    restricted_to, kept = restriction(restrict, dataset, classifier.classes)
    if restricted_to in SUBSETS:  # all are test images, whatever `extract` has carved
        dataset.items = [item._replace(split="test") for item in dataset.items]
    items = _chosen_items(dataset, split, source)
    if task == REGRESSION:
        targets = _matched_values(dataset, items, classifier.classes, source)
    else:
        classes = list(compress(classifier.classes, kept)) or classifier.classes
        targets = _matched_labels(task, items, classes, label_case or "error", source)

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
    for warning in leak_warnings(dataset.root, items, classifier.trained_on):
        log.warning("%s", warning)

    outcomes, targets, splits = np.concatenate(parts), targets[seen], np.array([item.split for item in items])
    masks = {name: mask for name in SPLITS if (mask := splits == name).any()}
    is_wrong = outcomes["place"] > 0 if task == CLASSIFICATION else None
    return {
        "metrics": {name: metrics_of(task, outcomes[mask], targets[mask]) for name, mask in masks.items()},
        "splits": {name: int(mask.sum()) for name, mask in masks.items()},
        "restricted_to": restricted_to,
        **corruption_errors(items, is_wrong),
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


def _chosen_items(dataset: Dataset, split: str | None, source: StrPath) -> list[Item]:
    if not dataset.items[0].split:
        log.info("%s has no splits, so all its images count as test, even any that were trained on.", source)
    items = with_splits(dataset.items)
    if split is None:
        return [item for item in items if item.split != "train"] or items
    require_choice("split", split, SPLITS)
    if chosen := [item for item in items if item.split == split]:
        return chosen
    raise MpcacheError(f"{source} has no {split} split. Leave out --split.")


def _matched_values(
    dataset: Dataset, items: list[Item], quantities: list[str], source: StrPath
) -> np.ndarray:
    values = dataset.targets.encode([item.label for item in items])
    if len(quantities) == len(dataset.quantities) == 1:
        return values
    columns = [name.casefold() for name in dataset.quantities]
    if missing := [name for name in quantities if name.casefold() not in columns]:
        raise MpcacheError(
            f"{source} lacks the model's targets {some_of(missing)}. They are matched by name."
        )
    return values[:, [columns.index(name.casefold()) for name in quantities]]


def _matched_labels(
    task: str, items: list[Item], classes: list[str], label_case: str, source: StrPath
) -> np.ndarray:
    by_case = {name.casefold(): name for name in classes}
    found = {name for item in items for name in names_in(task, item.label)}
    unknown = sorted(found - set(classes))
    respelled = {name: by_case[name.casefold()] for name in unknown if name.casefold() in by_case}
    if respelled and label_case == "error":
        raise MpcacheError(
            f"These labels of {source} differ from the model's only in letter case: {some_of(respelled)}. "
            "Correct them, or give --label-case merge."
        )
    respelled = respelled if label_case == "merge" else {}
    unknown = [name for name in unknown if name not in respelled]
    if len(unknown) == len(found):
        raise MpcacheError(
            f"No class of {source} ({some_of(unknown)}) is one of the model's ({some_of(classes)}). "
            "Classes are matched by name."
        )
    if unknown:
        effect = "their images count as wrong" if task == CLASSIFICATION else "the figures leave them out"
        log.warning("The model lacks these classes, so %s: %s.", effect, some_of(unknown))
    if task == MULTILABEL and (absent := sorted(set(classes) - found - set(respelled.values()))):
        log.warning(
            "No image here has these labels, so predicting one counts as wrong: %s. If they have columns, "
            "add those to --label-column.",
            some_of(absent),
        )
    labels = [label_of(task, (respelled.get(n, n) for n in names_in(task, item.label))) for item in items]
    if task == CLASSIFICATION:
        return Targets(task, classes).encode(labels)
    return Targets(task, classes + unknown).encode(labels)[:, : len(classes)]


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
