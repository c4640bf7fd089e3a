"""Using a trained model: `load`, `predict` and `evaluate`."""

import os
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from mpcache.api.keywords import TableKeywords, spelled_out
from mpcache.cache.reader import Cache
from mpcache.config.inputs import IMAGENET_SUBSETS, SourceConfig
from mpcache.config.setting import given_values
from mpcache.data.checks import seen_before
from mpcache.data.containers import exists, is_folder
from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.listing import find_images, refuse_unsupported
from mpcache.data.sources import Source
from mpcache.data.text_sources import TextSource
from mpcache.errors import MpcacheError, require_at_least, require_choice
from mpcache.metrics.abstention import answered, require_usable_threshold
from mpcache.model.model import Model
from mpcache.model.opening import open_labelled, open_model, scored_row
from mpcache.model.predictions import Prediction, claim_predictions, write_predictions
from mpcache.papers.benchmarks import open_source
from mpcache.papers.shifts import corruption_errors, restriction
from mpcache.report.documents import report_on
from mpcache.runs.run import PAGE
from mpcache.runtime.files import StrPath, is_cache_path
from mpcache.runtime.isolation import isolated
from mpcache.runtime.outputs import FolderKind, claim
from mpcache.runtime.paths import as_path, is_cache_address, refuse_address
from mpcache.runtime.progress import log, warn
from mpcache.specs import Json, TextSpec

EVALUATION = FolderKind("an evaluation")


@isolated
def load(model: StrPath, *, device: str = "auto", precision: str = "fp32") -> Model:
    """Load a run or an ONNX file once, to predict on images in memory. A run can also embed them."""
    opened = open_model(Path(model), device, precision)
    # This loads a run's backbone, and refuses a file that takes no images, before the first real request.
    opened.forward(np.ones((1, *opened.metadata.backbone.preprocessing.shape), opened.metadata.input_type))
    return opened


@isolated
def predict(
    model: StrPath,
    images: StrPath | Iterable[StrPath],
    output: StrPath | None = None,
    *,
    top_k: int | None = None,
    min_confidence: float | None = None,
    explain: StrPath | None = None,
    text_column: str | None = None,
    device: str = "auto",
    precision: str = "fp32",
    strict: bool = False,
    force: bool = False,
) -> Json:
    """Classify image files, all images below folders, or one cache, with a run or an ONNX file.

    Probabilities are sorted, largest first; `top_k` keeps only that many. A multi-label model gives
    `labels`, those that are more likely than not, in place of `label`. A regression gives only `values`.
    Below `min_confidence`, a prediction has `abstained`, and its label is None. `explain` is a folder for a
    page that shows what each prediction rests on. A model of text takes a table in place of the images.

    With an `output` (.csv or .jsonl), each finished batch is written there, and `predictions` is None.
    """
    require_at_least(1, top_k=top_k)
    if (
        output is not None
        and explain is not None
        and Path(output).resolve().is_relative_to(Path(explain).resolve())
    ):
        raise MpcacheError(f"--explain replaces all of {explain}. Give -o a file outside it.")
    with ExitStack() as stack:
        if output is not None:
            stack.enter_context(claim_predictions(Path(output), force))
        opened, dataset, batches = start_predicting(
            model, images, min_confidence, text_column, device, precision, strict
        )
        already_skipped = len(dataset.skipped)
        page = None
        if explain is not None:
            from mpcache.analysis.explaining import explaining  # an ONNX file does without torch

            explainer = stack.enter_context(explaining(opened, dataset, Path(explain), force))
            batches = explainer.following(batches)
            page = str(explainer.page)
        stack.enter_context(closing(batches))
        predictions = None
        if output is None:
            predictions = [prediction.as_json(top_k) for batch in batches for prediction in batch]
        else:
            write_predictions(Path(output), batches, top_k)
    return {
        "predictions": predictions,
        "output": None if output is None else os.fspath(output),
        "explanations": page,
        "images": len(dataset.items) - (len(dataset.skipped) - already_skipped),
        "skipped": [skip._asdict() for skip in dataset.skipped],
    }


def start_predicting(
    model: StrPath,
    images: StrPath | Iterable[StrPath],
    min_confidence: float | None,
    text_column: str | None,
    device: str,
    precision: str,
    strict: bool,
) -> tuple[Model, Dataset, Generator[list[Prediction], None, None]]:
    """Open the model and its inputs. Nothing is computed until the batches are read."""
    refuse_address(model)
    paths = _existing_paths([images] if isinstance(images, str | os.PathLike) else images)
    opened = open_model(Path(model), device, precision)
    require_usable_threshold(min_confidence, opened.metadata.task)
    dataset, cache = _open_inputs(paths, opened, text_column)
    return opened, dataset, opened.predictions(dataset, cache, min_confidence, strict)


def _existing_paths(given: Iterable[StrPath]) -> list[Path]:
    paths = []
    for path in given:
        if hasattr(given, "columns") or not isinstance(path, str | os.PathLike):
            raise MpcacheError("predict takes paths. For data in memory, use mpcache.load(model).predict.")
        if not is_cache_address(path):
            refuse_address(path)
            if not exists(Path(path)):
                raise MpcacheError(f"{path} does not exist.")
        paths.append(as_path(path))
    return paths


def _open_inputs(paths: list[Path], model: Model, text_column: str | None) -> tuple[Dataset, Cache | None]:
    backbone = model.metadata.backbone
    source = open_source(paths[0], {"text_column": text_column}, backbone.reads_text) if paths else None
    if isinstance(backbone, TextSpec):
        if len(paths) != 1 or not isinstance(source, TextSource):
            raise MpcacheError("A model of text takes one table, or one folder of tables.")
        return source.read_texts(None, backbone.preprocessing.columns), None
    if source and source.is_text:
        raise MpcacheError(f"The model takes images, and {source} is given as text.")
    if not any(map(is_cache_path, paths)):
        return Dataset(Path(), [Item(image, "", "") for path in paths for image in _images_at(path)]), None
    if len(paths) > 1:
        raise MpcacheError("predict takes one cache, with no other caches or images beside it.")
    cache = Cache(paths[0])
    if problem := model.cache_problem(cache):
        raise MpcacheError(problem)
    warn(model.decoding_warnings(cache))
    dataset = cache.catalog.dataset
    return replace(dataset, items=dataset.everything, pool=[]), cache


def _images_at(path: Path) -> list[str]:
    refuse_unsupported(path)
    found = [str(path / inside) for inside in find_images(path)] if is_folder(path) else [str(path)]
    if not found:
        raise MpcacheError(f"{path} holds no images.")
    return found


@isolated
@spelled_out
def evaluate(
    model: StrPath,
    source: Any,
    output: StrPath | None = None,
    *,
    split: str | None = None,
    restrict: str = "auto",
    min_confidence: float | None = None,
    text_column: str | None = None,
    decimal_mark: str | None = None,
    device: str = "auto",
    precision: str = "fp32",
    samples: bool = True,
    strict: bool = False,
    force: bool = False,
    **settings: Unpack[TableKeywords],
) -> Json:
    """Accuracy on the validation and test splits, or on `split`. Classes are matched by name.

    Images in a source that has no splits count as its test split. With `min_confidence`, `answered` gives
    the share of each split that reaches it, and the accuracy on those images. `source` may be in memory.
    With an `output` folder, the report is written there.
    """
    given = given_values(locals() | settings)
    config = SourceConfig.build(given)
    opened = open_model(Path(model), device, precision)
    task = opened.metadata.task
    require_usable_threshold(min_confidence, task)
    source = open_source(source, given, is_text=bool(opened.metadata.tokenizer))
    dataset, cache = open_labelled(source, config, opened)
    restricted_to, kept = restriction(restrict, dataset, opened.classes)
    # A validation split that `extract` held out is no split of these test sets.
    is_unsplit = all(item.auto_split or item.split in ("", "train") for item in dataset.items)
    if restricted_to in IMAGENET_SUBSETS and is_unsplit:
        dataset.items = [item._replace(split="test") for item in dataset.items]

    training = dataset.split("train")
    dataset = replace(dataset, items=_chosen_items(dataset, split, source))
    with claim(Path(output), EVALUATION, force) if output else nullcontext() as folder:
        unscored = [] if dataset.split("train") else training
        row, warnings = scored_row(opened, dataset, cache, config, unscored, strict=strict, kept=kept)
        dataset = row.dataset
        record = row.run.record
        splits = row.run.splits
        leaks = seen_before(dataset.items, row.run.trained_on, "The run", dataset.noun)
        warn(leaks)
        if folder:
            record.settings = record.settings | {"samples": samples and record.shows_samples}
            row = replace(row, cache=str(source))
            folder.write(report_on([row], row, warnings + leaks, dataset=str(source))[1])
    result = {
        "metrics": record.metrics,
        "metrics_by_target": record.metrics_by_target,
        **record.worth,
        "report": str(Path(output, PAGE)) if output else None,
        "splits": dataset.split_sizes,
        "answered": None,
        "restricted_to": restricted_to,
        **corruption_errors(dataset, splits),
        "warnings": warnings + leaks,
        "skipped": [skip._asdict() for skip in dataset.skipped],
    }
    if min_confidence is not None:
        result["answered"] = {
            name: answered(scored.answers, min_confidence) for name, scored in splits.items()
        }
    if source.is_text:
        result["input"] = "text"
    return result


def _chosen_items(dataset: Dataset, split: str | None, source: Source) -> list[Item]:
    if not dataset.items[0].split:
        message = "%s has no splits, so all its %s count as test, even any that were trained on."
        log.info(message, source, dataset.noun)
    elif split is None and all(item.auto_split for item in dataset.items):
        log.info("%s has only a held-out validation split, so only those images are scored.", source)
    items = dataset.with_default_split("test").items
    if split is None:
        return [item for item in items if item.split != "train"] or items
    require_choice("split", split, SPLITS)
    if chosen := [item for item in items if item.split == split]:
        return chosen
    raise MpcacheError(f"{source} has no {split} split. Leave out --split.")
