"""Opening a model, and the data that it is to be scored on. Only a run imports torch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset, Item, among_hashes
from mpcache.data.formats import has_image_suffix
from mpcache.data.groups import with_guessed_groups
from mpcache.data.scan import identified
from mpcache.data.sources import Source
from mpcache.data.tables.columns import UNNAMED_LABEL
from mpcache.data.text_sources import TextSource
from mpcache.errors import MpcacheError, flag
from mpcache.export.metadata import FEATURES, IMAGES, TEXT
from mpcache.model.model import Model
from mpcache.model.predictions import Outputs
from mpcache.report.rows import ResultRow
from mpcache.runtime.progress import log, warn
from mpcache.specs import TextSpec


class OnnxModel(Model):
    """A Model that runs an exported file, without PyTorch."""

    def __init__(self, path: Path, device: str) -> None:
        from mpcache.export.runtime import CPU, Session  # a run does without onnxruntime

        self._session = Session(path, device)
        takes_features = FEATURES[0] in self._session.inputs
        metadata = self._session.metadata
        super().__init__(metadata.as_run(path), metadata, self._session.provider != CPU, takes_features)

    def forward(self, inputs: np.ndarray) -> Outputs:
        if self.takes_features:
            raise MpcacheError(
                f"{self.run.path} was exported with --head-only and takes features, not images. "
                "Use its run, or export that without --head-only."
            )
        if self.metadata.tokenizer:
            return self._run({name: np.ascontiguousarray(inputs[:, row]) for row, name in enumerate(TEXT)})
        return self._run({IMAGES: inputs})

    def forward_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> Outputs:
        if tokens is None:  # the input exists for every head, though this one ignores it
            tokens = np.zeros([len(summary), *map(int, self._session.inputs["tokens"][1:])], np.float32)
        return self._run({"summary": summary, "tokens": tokens.astype(np.float32, copy=False)})

    def _run(self, inputs: dict[str, np.ndarray]) -> Outputs:
        found = self._session.run(inputs)
        return Outputs(found[0], found[-1][:, 0] if self.metadata.has_novelty else None)


def open_model(path: Path, device: str, precision: str) -> Model:
    """Open a run, an ONNX file, or the run that a fit's folder has shipped."""
    if has_image_suffix(path.name):
        raise MpcacheError(f"{path} is an image. Give the run or the ONNX file first, and then the images.")
    if path.suffix.lower() == ".onnx" or path.is_file():
        if precision != "fp32":
            raise MpcacheError(f"--precision is for runs; that of {path} was fixed when it was exported.")
        return OnnxModel(path, device)
    from mpcache.model.torch_model import TorchModel
    from mpcache.runs.run import Run

    return TorchModel(Run.load(path), device, precision)


def open_labelled(
    source: Source, config: SourceConfig, model: Model | None = None
) -> tuple[Dataset, Cache | None]:
    """Read a source, for the task of any model. A cache's dataset comes without the files that it skipped."""
    backbone = model.metadata.backbone if model else None
    if isinstance(source, TextSource):
        if not (model and isinstance(backbone, TextSpec)):
            raise MpcacheError(f"The model takes images, and {source} is given as text.")
        return source.read_texts(_for_model(config, model), backbone.preprocessing.columns), None
    if not source.is_cache:
        return with_guessed_groups(source.read(_for_model(config, model) if model else config)), None
    if fixed := sorted(config.given().keys() - {"task", "root", "label_case", "val_fraction"}):
        raise MpcacheError(
            f"{flag(fixed[0])} was fixed when {source} was extracted. To change it, give the table instead."
        )
    cache = Cache(source.path)
    cache.require_labels()
    dataset = cache.catalog.dataset
    if model and dataset.task != model.metadata.task:
        raise MpcacheError(f"{source} has {dataset.task} targets, and the model is for {model.task}.")
    if dataset.needs_lookalikes:
        from mpcache.metrics.lookalikes import grouped_dataset  # it imports torch

        dataset = grouped_dataset(cache)
    if model:
        dataset = _as_validated(dataset, model.run.trained_on)
    return replace(dataset, skipped=[], root=config.root or dataset.root), cache


def _as_validated(dataset: Dataset, trained_on: np.ndarray) -> Dataset:
    """If the validation split was drawn anew since a run's training, hold out what it never saw."""
    drawn = [item for item in dataset.items if item.auto_split]
    unseen = set(drawn) - set(among_hashes(drawn, trained_on))
    if not unseen or all(item in unseen for item in drawn if item.split == "val"):
        return dataset
    log.info("The run was trained on another split, so the images that it has not seen count as val.")
    sides = {item: "val" if item in unseen else "train" for item in drawn}
    return replace(
        dataset, items=[item._replace(split=sides.get(item, item.split)) for item in dataset.items]
    )


def scored_row(
    model: Model,
    dataset: Dataset,
    cache: Cache | None,
    config: SourceConfig,
    training: Sequence[Item] = (),
    **options: Any,
) -> tuple[ResultRow, list[str]]:
    """Score the model, and return its results and any warnings. `training` shows what has leaked."""
    dataset, splits, classes, warnings = model.score(dataset, cache, config, **options)
    dataset = with_guessed_groups(identified(dataset))
    run = replace(model.run, record=replace(model.run.record))
    if "val" in splits and run.record.settings.get("refit") and not len(run.trained_on):
        caveat = "The model was refitted on its own validation images. On those, its figures mean nothing."
        warn([caveat])
        warnings.append(caveat)
    run.set_outcomes(splits, dataset)
    run.assess(replace(dataset, items=[*training, *dataset.items]), run.trained_on)
    return ResultRow(str(cache.path if cache else dataset.root), dataset, [run], classes), warnings


def _for_model(config: SourceConfig, model: Model) -> SourceConfig:
    """Set the config to read the model's task and, for regression, the columns that it was trained on."""
    has_named_targets = not model.metadata.task.has_classes and model.classes != [UNNAMED_LABEL]
    if has_named_targets and config.label_column is None:
        config = replace(config, label_column=",".join(model.classes))
    return replace(config, task=model.task, names_task="-1" in model.classes)  # so that -1 stays a class
