"""A trained model on labelled images, or on a cache of them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpcache.cache.formats import is_cache_path
from mpcache.cache.layout import feature_fingerprint
from mpcache.cache.reader import Cache
from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.loader import Request
from mpcache.data.sources import Source
from mpcache.data.survey import refuse_skipped, report_skipped
from mpcache.errors import MpcacheError, require_choice, some_of
from mpcache.files import StrPath
from mpcache.jobs.classifiers import Classifier, classify_files, open_classifier
from mpcache.progress import log
from mpcache.specs import Json, differences
from mpcache.training.metrics import accuracies, class_indices, places_of_labels

CACHED_BATCH = 32


def evaluate(
    model: StrPath,
    source: StrPath,
    *,
    split: str | None = None,
    root: StrPath | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_case: str = "error",
    device: str = "auto",
    precision: str = "fp32",
    strict: bool = False,
) -> Json:
    """Accuracy on the validation and test splits, or on `split`. Classes are matched by name.

    Images in a source that has no splits count as its test split.
    """
    cache = Cache(Path(source)) if is_cache_path(Path(source)) else None
    if cache:
        stored = cache.catalog.dataset
        dataset = Dataset(Path(root) if root else stored.root, stored.items)
    else:
        dataset = Source.of(source, root, (path_column, label_column, split_column, None), label_case).read()
    items = _chosen_items(dataset, split, source)
    classifier = open_classifier(Path(model), device, precision)
    labels = _matched_labels(items, classifier.classes, label_case, source)

    skipped = list(dataset.skipped)
    if cache and classifier.takes_features:
        batches = _from_cache(classifier, cache, items)
    else:
        batches = classify_files(
            classifier, dataset.root, [Request(i.path, i.content) for i in items], skipped
        )
    places, seen = np.zeros(len(items), np.int64), np.zeros(len(items), bool)
    for positions, logits in batches:
        places[positions], seen[positions] = places_of_labels(logits, labels[positions]), True
    refuse_skipped(dataset.root, skipped, strict=strict, any_left=bool(seen.any()))
    report_skipped(skipped)

    splits = np.array([item.split for item in items])
    masks = {name: mask for name in SPLITS if (mask := seen & (splits == name)).any()}
    return {
        "metrics": {name: accuracies(places[mask], labels[mask]) for name, mask in masks.items()},
        "splits": {name: int(mask.sum()) for name, mask in masks.items()},
        "skipped": [skip._asdict() for skip in skipped],
    }


def _chosen_items(dataset: Dataset, split: str | None, source: StrPath) -> list[Item]:
    if not dataset.items[0].split:
        log.info("%s has no splits, so all its images count as test, even any that were trained on.", source)
    items = [item if item.split else item._replace(split="test") for item in dataset.items]
    if split is None:
        return [item for item in items if item.split != "train"] or items
    require_choice("split", split, SPLITS)
    if chosen := [item for item in items if item.split == split]:
        return chosen
    raise MpcacheError(f"{source} has no {split} split. Leave out --split.")


def _matched_labels(items: list[Item], classes: list[str], label_case: str, source: StrPath) -> np.ndarray:
    known = set(classes)
    by_case = {name.casefold(): name for name in classes}
    unknown = sorted({item.label for item in items} - known)
    respelled = {label: by_case[label.casefold()] for label in unknown if label.casefold() in by_case}
    if respelled and label_case == "error":
        raise MpcacheError(
            f"These labels of {source} differ from the model's only in letter case: {some_of(respelled)}. "
            "Correct them, or give --label-case merge."
        )
    respelled = respelled if label_case == "merge" else {}
    labels = class_indices([respelled.get(item.label, item.label) for item in items], classes)
    unknown = [label for label in unknown if label not in respelled]
    if (labels < 0).all():
        raise MpcacheError(
            f"No class of {source} ({some_of(unknown)}) is one of the model's ({some_of(classes)}). "
            "Classes are matched by name."
        )
    if unknown:
        log.warning("The model lacks these classes, so their images count as wrong: %s.", some_of(unknown))
    return labels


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
