"""A trained model and labelled images → its figures."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mpcache.config.choices import IMAGENET_SUBSETS
from mpcache.config.inputs import SourceConfig
from mpcache.config.setting import given_values
from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError, require_choice
from mpcache.evaluation.abstention import answered, require_usable_threshold
from mpcache.evaluation.shifts import corruption_errors, restriction
from mpcache.files import StrPath
from mpcache.isolation import isolated
from mpcache.model.opening import leak_warnings, open_labelled, open_model, with_splits
from mpcache.papers.benchmarks import open_source
from mpcache.progress import log, warn
from mpcache.specs import Json


@isolated
def evaluate(
    model: StrPath,
    source: Any,
    *,
    split: str | None = None,
    restrict: str = "auto",
    min_confidence: float | None = None,
    root: StrPath | None = None,
    path_column: str | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    decimal_mark: str | None = None,
    label_case: str | None = None,
    class_depth: int | str | None = None,
    device: str = "auto",
    precision: str = "fp32",
    strict: bool = False,
) -> Json:
    """Accuracy on the validation and test splits, or on `split`. Classes are matched by name.

    Images in a source that has no splits count as its test split. With `min_confidence`, `answered` gives
    the share of each split that reaches it, and the accuracy on those images. `source` may be in memory.
    """
    given = given_values(locals())
    config = SourceConfig.build(given)
    opened = open_model(Path(model), device, precision)
    task = opened.metadata.task
    require_usable_threshold(min_confidence, task)
    source = open_source(source, given, is_text=bool(opened.metadata.tokenizer))
    dataset, cache = open_labelled(source, config, opened)
    restricted_to, kept = restriction(restrict, dataset, opened.classes)
    # A validation split that `extract` held out is no split of these test sets.
    if restricted_to in IMAGENET_SUBSETS and all(
        item.auto_split or item.split in ("", "train") for item in dataset.items
    ):
        dataset.items = [item._replace(split="test") for item in dataset.items]

    dataset = replace(dataset, items=_chosen_items(dataset, split, source))
    dataset, splits, classes, warnings = opened.score(dataset, cache, config, strict=strict, kept=kept)
    leaks = leak_warnings(dataset, opened.trained_on)
    warn(leaks)
    result = {
        "metrics": {
            name: scored.metrics_on(dataset, name, opened.classes) for name, scored in splits.items()
        },
        "metrics_by_target": None,
        "splits": dataset.split_sizes,
        "answered": None,
        "restricted_to": restricted_to,
        **corruption_errors(dataset, splits),
        "warnings": warnings + leaks,
        "skipped": [skip._asdict() for skip in dataset.skipped],
    }
    if not task.has_classes:
        result["metrics_by_target"] = {name: scored.by_target(classes) for name, scored in splits.items()}
    if min_confidence is not None:
        result["answered"] = {
            name: answered(scored.answers, min_confidence) for name, scored in splits.items()
        }
    if source.is_text:
        result["input"] = "text"
    return result


def _chosen_items(dataset: Dataset, split: str | None, source: Source) -> list[Item]:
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
