"""A run or an ONNX file that stays loaded, for a program that has its images in memory."""

import io
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from mpcache.data.image_warnings import flaw_warnings, narrow_range_warnings
from mpcache.data.in_memory import MemoryReader
from mpcache.data.loader import Loader, Request
from mpcache.errors import MpcacheError, require_at_least
from mpcache.evaluation.abstention import require_usable_threshold
from mpcache.inference.classifiers import Classifier, Outputs, batch_size_of
from mpcache.inference.prediction import predictions_of
from mpcache.inference.texts import classify_texts, listed_texts
from mpcache.isolation import default_settings, isolated
from mpcache.progress import warn
from mpcache.specs import Json, Preprocessing, TextSpec
from mpcache.text.tokenising import Tokenised

if TYPE_CHECKING:  # an ONNX file does without torch
    from torch import nn

    from mpcache.runs.run import Run


class LoadedModel:
    """Its methods take one image or several: paths, files' bytes, PIL images, arrays or tensors.

    A model of text takes strings, or pairs of them. Threads may share it: they decode at the same
    time, and take turns at the model.
    """

    def __init__(self, classifier: Classifier, run: "Run | None") -> None:
        self._classifier, self._run, self._turn = classifier, run, threading.Lock()
        self.task, self.classes = classifier.task.name, list(classifier.classes)

    def predict(
        self, images: Any, *, top_k: int | None = None, min_confidence: float | None = None
    ) -> list[Json]:
        """Return a prediction for each image, as `mpcache.predict` does. Only a file's has a `path`."""
        require_at_least(1, top_k=top_k)
        require_usable_threshold(min_confidence, self._classifier.task)
        inputs = self._listed(images)
        paths = iter([os.fspath(one) if isinstance(one, str | os.PathLike) else None for one in inputs])
        with default_settings():
            batches = (
                predictions_of(
                    self._classifier, list(islice(paths, len(outputs.values))), outputs, min_confidence
                )
                for outputs in self._outputs(inputs)
            )
            return [prediction.as_json(top_k) for batch in batches for prediction in batch]

    def embed(self, images: Any) -> np.ndarray:
        """Return the summaries that the head reads, as float32 [images, width]."""
        none = np.empty((0, self._required_run("embed").shape.summary_width), np.float32)
        with default_settings():
            return np.concatenate(
                [none, *(outputs.summary for outputs in self._outputs(self._listed(images)))]
            )

    def preprocess(self, images: Any) -> np.ndarray:
        """Return the input of `module`: uint8 [images, height, width, 3], or `Tokenised.batch`."""
        inputs, rule = self._listed(images), self._classifier.backbone.preprocessing
        if tokenizer := self._classifier.tokenizer:
            return Tokenised(tokenizer, inputs).batch(np.arange(len(inputs)))
        return np.concatenate(
            [np.empty((0, *rule.shape), np.uint8), *pixel_batches(inputs, rule, len(inputs) or 1)]
        )

    @cached_property
    @isolated
    def module(self) -> "nn.Module":
        """A copy of the model, on the CPU, that maps `preprocess`'s pixels to logits or values."""
        from mpcache.inference.run_classifier import RunClassifier

        return RunClassifier(self._required_run("module"), "cpu", "fp32").network

    def _listed(self, given: Any) -> list[Any]:
        spec = self._classifier.backbone
        return (
            listed_texts(given, len(spec.preprocessing.columns))
            if isinstance(spec, TextSpec)
            else listed_images(given)
        )

    def _required_run(self, name: str) -> "Run":
        if self._run is None:
            raise MpcacheError(f"An ONNX file has no `{name}`. Load the run that it was exported from.")
        return self._run

    def _outputs(self, images: list[Any]) -> Iterator[Outputs]:
        classifier = self._classifier
        if classifier.tokenizer:
            with self._turn:
                outputs_of_texts = list(classify_texts(classifier, images))
            yield from outputs_of_texts
            return
        for pixels in pixel_batches(images, classifier.backbone.preprocessing, batch_size_of(classifier)):
            with self._turn:
                outputs = classifier.from_pixels(pixels)
            yield outputs


def listed_images(images: Any) -> list[Any]:
    """An array of two or three dimensions is one image, and one of four is several."""
    if hasattr(images, "iloc"):  # pandas
        images = images.iloc[:, 0] if images.shape[1:] == (1,) else images
        if images.ndim > 1:
            raise MpcacheError("Give the DataFrame's column of images, and not all its columns.")
    is_one = isinstance(
        images, str | os.PathLike | bytes | bytearray | memoryview | Image.Image | Mapping | io.IOBase
    )
    if is_one or getattr(images, "ndim", None) in (2, 3) or not isinstance(images, Iterable):
        images = [images]
    return [image.read() if isinstance(image, io.IOBase) else image for image in images]


def pixel_batches(images: list[Any], rule: Preprocessing, size: int) -> Iterator[np.ndarray]:
    """An unreadable image is an error, so that each result keeps the position of its image."""
    loader = Loader(MemoryReader({"": [{"image": image} for image in images]}), rule, rule_is_fixed=True)
    for start in range(0, len(images), size):
        loaded = loader.load([Request(str(index)) for index in range(start, min(start + size, len(images)))])
        for offset, reason in loaded.failures.items():
            image = images[start + offset]
            name = image if isinstance(image, str | os.PathLike) else f"Image {start + offset}"
            raise MpcacheError(f"{name}: {reason}.")
        warn(narrow_range_warnings(loaded.used_range) + flaw_warnings(loaded.flaws))
        yield loaded.pixels
