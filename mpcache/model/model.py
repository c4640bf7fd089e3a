"""The Model: it predicts, embeds and scores a Dataset or a Cache, over PyTorch or ONNX Runtime."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from mpcache.cache.codec import bases_checksum
from mpcache.cache.reader import Cache
from mpcache.config.inputs import SourceConfig
from mpcache.data.checks import refuse_skipped, report_skipped
from mpcache.data.dataset import SPLITS, Dataset, Item, Skipped, TextDataset
from mpcache.errors import MpcacheError, require_at_least
from mpcache.export.metadata import Metadata
from mpcache.metrics.abstention import require_usable_threshold
from mpcache.metrics.scores import Scored, staged_outcomes
from mpcache.model.batches import given_dataset, input_batches
from mpcache.model.matching import match_targets
from mpcache.model.predictions import Outputs, Prediction, make_predictions
from mpcache.runs.run import Run
from mpcache.runtime.host import keep_freed_memory
from mpcache.runtime.isolation import default_settings
from mpcache.runtime.progress import progress, warn
from mpcache.specs import Json

BATCH_ON_GPU = 64  # `devices` would import torch, which an ONNX file does not need
BATCH_ON_CPU = 8
BATCH_OF_TOKENS = 32
BATCH_OF_SUMMARIES = 2048


class Scores(NamedTuple):
    dataset: Dataset  # the samples that were scored
    splits: dict[str, Scored]
    classes: list[str]  # those that only the dataset has come last, where their negative targets index them
    warnings: list[str]


class Model(ABC):
    """`mpcache.load` returns this. Its public members are `predict`, `embed`, `preprocess` and `module`.

    They take one image or several: paths, files' bytes, PIL images, arrays or tensors. A model of text takes
    strings, or pairs of them. Threads may share it: they decode together, and take turns at the model.
    """

    def __init__(self, run: Run, metadata: Metadata, is_accelerated: bool, takes_features: bool) -> None:
        self.run = run
        self.metadata = metadata
        self.task = metadata.task.name
        self.classes = list(metadata.classes)
        self.is_accelerated = is_accelerated
        self.takes_features = takes_features  # whether it can answer from the last block's cached features
        self._turn = threading.Lock()

    def predict(
        self, images: Any, *, top_k: int | None = None, min_confidence: float | None = None
    ) -> list[Json]:
        """Return a prediction for each image, as `mpcache.predict` does. Only a file's has a `path`."""
        require_at_least(1, top_k=top_k)
        require_usable_threshold(min_confidence, self.metadata.task)
        dataset, inputs = given_dataset(images, self.metadata)
        paths = [os.fspath(image) if isinstance(image, str | os.PathLike) else None for image in inputs]
        found = []
        with default_settings():
            for positions, outputs in self.outputs(dataset):
                names = [paths[position] for position in positions]
                found += make_predictions(self.metadata, names, outputs, min_confidence)
            return [prediction.as_json(top_k) for prediction in found]

    def embed(self, images: Any) -> np.ndarray:
        """Return the summaries that the head reads, as float32 [images, width]."""
        raise MpcacheError("An ONNX file has no `embed`. Load the run that it was exported from.")

    @property
    def module(self) -> Any:
        """A copy of the model as an nn.Module on the CPU, from `preprocess`'s values to logits or values."""
        raise MpcacheError("An ONNX file has no `module`. Load the run that it was exported from.")

    def preprocess(self, images: Any) -> np.ndarray:
        """Return `module`'s input: uint8 [images, height, width, 3], or ids and mask [texts, 2, length]."""
        dataset, _ = given_dataset(images, self.metadata)
        shape = self.metadata.backbone.preprocessing.shape
        for positions, inputs in input_batches(dataset, self.metadata, len(dataset.items) or 1):
            return inputs[np.argsort(positions)]
        return np.empty((0, *shape), self.metadata.input_type)

    @abstractmethod
    def forward(self, inputs: np.ndarray) -> Outputs:
        """Run the whole model on what `preprocess` gives."""

    @abstractmethod
    def forward_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> Outputs: ...

    def outputs(
        self, dataset: Dataset, cache: Cache | None = None, skipped: list[Skipped] | None = None
    ) -> Iterator[tuple[list[int], Outputs]]:
        """Yield the positions and the outputs of the dataset's samples, in order. This is the one loop.

        The cache is used if the model can start from it. Unreadable images join `skipped`, or are an error.
        """
        if cache and self._uses(cache):
            batches = self._numbered(self._cached_outputs(cache, dataset.items))
        else:
            batches = self._computed_outputs(dataset, skipped)
        with progress("Scoring", len(dataset.items), dataset.noun) as advance:
            for positions, outputs in batches:
                yield positions, outputs
                advance(len(positions))

    def predictions(
        self, dataset: Dataset, cache: Cache | None, min_confidence: float | None, strict: bool
    ) -> Generator[list[Prediction], None, None]:
        """Yield the predictions a batch at a time. Unreadable images join the dataset's skipped ones."""
        any_left = False
        for positions, outputs in self.outputs(dataset, cache, dataset.skipped):
            refuse_skipped(dataset, dataset.skipped, strict=strict, any_left=True)
            paths = [dataset.items[position].path for position in positions]
            batch = make_predictions(self.metadata, paths, outputs, min_confidence)
            if isinstance(dataset, TextDataset):
                batch = [answer._replace(text=dataset.texts[str(answer.path)]) for answer in batch]
            any_left = True
            yield batch
        refuse_skipped(dataset, dataset.skipped, strict=strict, any_left=any_left)
        report_skipped(dataset.skipped)

    def score(
        self,
        dataset: Dataset,
        cache: Cache | None,
        config: SourceConfig | None = None,
        *,
        strict: bool = True,
        kept: np.ndarray | None = None,
    ) -> Scores:
        """Score each split of the dataset, whose labels are matched by name. `kept` restricts the classes."""
        serving = self.run.serving
        if kept is not None and len(serving.shift) > 1:
            serving = serving._replace(shift=list(compress(serving.shift, kept)))
        task = self.metadata.task
        classes = self.classes if kept is None else list(compress(self.classes, kept))
        targets, classes, warnings = match_targets(dataset, classes, config or SourceConfig())
        warnings += self.decoding_warnings(cache)
        warn(warnings)  # before the long part

        skipped = list(dataset.skipped)
        scored: list[int] = []
        stages = []
        for positions, outputs in self.outputs(dataset, cache, skipped):
            values = outputs.values if kept is None else outputs.values[:, kept]
            scored += positions
            stages.append(staged_outcomes(task, values, targets[positions], serving))
        refuse_skipped(dataset, skipped, strict=strict, any_left=bool(scored))
        report_skipped(skipped)

        dataset = replace(dataset, items=[dataset.items[position] for position in scored], skipped=skipped)
        whole = Scored(task, targets[scored], np.concatenate(stages))
        names = np.array([item.split for item in dataset.items])
        splits = {name: whole[names == name] for name in SPLITS if name in names}
        return Scores(dataset, splits, classes, warnings)

    def cache_problem(self, cache: Cache) -> str | None:
        """Say why the model cannot answer from this cache alone, or return None if it can."""
        layout = cache.layout
        remedy = "Give the images instead, or extract them with --like and the model's run."
        if differing := layout.backbone.conflicts_with(self.metadata.backbone):
            listed = "; ".join(differing[:8])
            return f"{cache.path} holds other features than the model was trained on: its {listed}. {remedy}"
        if not (self.takes_features or self.run.needed_blocks):
            return (
                f"The model starts from images, so it cannot read the features in {cache.path}. "
                "Give the images, or a run that was trained on cached features."
            )
        if missing := set(self.run.needed_blocks) - {*layout.block_numbers, layout.depth}:
            listed = ",".join(map(str, sorted(missing)))
            return f"{cache.path} lacks features that the run reads, from --blocks {listed}. {remedy}"
        reads_last_block = self.takes_features or layout.depth in self.run.needed_blocks
        if reads_last_block and self.metadata.reads_tokens and layout.summary_only:
            return f"{cache.path} was made with --summary-only, and this head reads tokens. {remedy}"
        bases = bases_checksum(cache.catalog.bases_for(self.run.needed_blocks))
        has_other_axes = self.metadata.reads_tokens and bases != self.metadata.bases
        if layout.is_compact and (self.run.tuning or has_other_axes):
            return f"{cache.path} is compact, and lacks some of the axes that the model reads. {remedy}"
        return None

    def decoding_warnings(self, cache: Cache | None) -> list[str]:
        decoding = self.metadata.backbone.preprocessing.decoding
        if not (cache and self._uses(cache)) or cache.layout.backbone.preprocessing.decoding == decoding:
            return []
        return [
            f"{cache.path} and the model are from different releases, which prepare images a little "
            "differently, above all large JPEGs. Give the images for the model's exact figures."
        ]

    def _uses(self, cache: Cache) -> bool:
        """A model that was made for cached features refuses another cache. Others turn to its images."""
        problem = self.cache_problem(cache)
        if problem and self.takes_features:
            raise MpcacheError(problem)
        return not problem

    def _cached_outputs(self, cache: Cache, items: list[Item]) -> Iterator[Outputs]:
        keep_freed_memory()
        reads_tokens = self.metadata.reads_tokens
        rows = cache.catalog.rows(items)
        size = BATCH_OF_TOKENS if reads_tokens else BATCH_OF_SUMMARIES
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            tokens = cache.token_values(batch) if reads_tokens else None
            yield self.forward_features(cache.gather("summary", batch), tokens)

    def _computed_outputs(
        self, dataset: Dataset, skipped: list[Skipped] | None
    ) -> Iterator[tuple[list[int], Outputs]]:
        """Texts are batched by their length, so outputs wait here until all the earlier ones are there."""
        size = BATCH_ON_GPU if self.is_accelerated else BATCH_ON_CPU
        positions: list[int] = []
        waiting = []
        done = 0
        for rows, inputs in input_batches(dataset, self.metadata, size, self.is_accelerated, skipped):
            with self._turn:
                waiting.append(self.forward(inputs))
            positions += rows
            if not self.metadata.tokenizer or max(positions) < done + len(positions):
                yield sorted(positions), Outputs.join(waiting, np.argsort(positions))
                done += len(positions)
                positions = []
                waiting = []

    @staticmethod
    def _numbered(batches: Iterator[Outputs]) -> Iterator[tuple[list[int], Outputs]]:
        done = 0
        for outputs in batches:
            yield list(range(done, done + len(outputs.values))), outputs
            done += len(outputs.values)
