"""Predictions for image files, one batch at a time."""

from collections.abc import Generator, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpcache.data.containers import exists, is_folder
from mpcache.data.dataset import Skipped
from mpcache.data.listing import find_images
from mpcache.data.loader import Request
from mpcache.data.samples import FileReader
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.data.unsupported import refuse_unsupported
from mpcache.errors import MpcacheError, require_at_least
from mpcache.files import StrPath
from mpcache.inference.classifiers import classify_files, open_classifier
from mpcache.specs import Json
from mpcache.tasks.task import Task, require_finite


class Prediction(NamedTuple):
    path: str
    task: Task
    classes: list[str]
    outputs: np.ndarray  # logits, or a regression's values

    @property
    def probabilities(self) -> np.ndarray:
        return self.task.probabilities(self.outputs)

    @property
    def labels(self) -> list[str]:
        """The predicted class or, with several labels, those that are more likely than not."""
        return list(self.ranked(1 if self.task.has_one_label else int((self.outputs > 0).sum())))

    @property
    def confidence(self) -> float:
        """The predicted class's probability or, with several labels, that of the least certain yes or no."""
        shares = self.probabilities
        return float(shares.max() if self.task.has_one_label else np.maximum(shares, 1 - shares).min())

    def ranked(self, count: int | None) -> dict[str, float]:
        """The most likely classes, with their probabilities."""
        shares = self.probabilities
        return {self.classes[i]: float(shares[i]) for i in np.argsort(-self.outputs, stable=True)[:count]}

    def as_json(self, top_k: int | None) -> Json:
        if not self.task.has_classes:
            return {"path": self.path, "values": dict(zip(self.classes, self.outputs.tolist(), strict=True))}
        answer: Json = {"label": self.labels[0]} if self.task.has_one_label else {"labels": self.labels}
        return {"path": self.path, **answer, "probabilities": self.ranked(top_k)}


class Predictor:
    def __init__(
        self,
        model: Path,
        images: Iterable[StrPath],
        top_k: int | None,
        device: str,
        precision: str,
        strict: bool,
    ) -> None:
        require_at_least(1, top_k=top_k)
        self._requests = [Request(path) for path in _image_paths(images)]
        self.classifier = open_classifier(model, device, precision)
        self.top_k, self.strict = top_k, strict
        self.skipped: list[Skipped] = []
        self.finished = 0

    def batches(self) -> Generator[list[Prediction], None, None]:
        task, classes = self.classifier.task, self.classifier.classes
        for positions, outputs in classify_files(
            self.classifier, FileReader(Path()), self._requests, self.skipped
        ):
            require_finite(outputs)
            refuse_skipped(Path(), self.skipped, strict=self.strict, any_left=True)
            paths = (self._requests[position].path for position in positions)
            yield [Prediction(path, task, classes, row) for path, row in zip(paths, outputs, strict=True)]
            self.finished += len(positions)
        refuse_skipped(Path(), self.skipped, strict=self.strict, any_left=self.finished > 0)
        report_skipped(self.skipped)


def _image_paths(given: Iterable[StrPath]) -> list[str]:
    paths = []
    for path in map(Path, given):
        if not exists(path):
            raise MpcacheError(f"{path} does not exist.")
        refuse_unsupported(path)
        found = [str(path / inside) for inside in find_images(path)] if is_folder(path) else [str(path)]
        if not found:
            raise MpcacheError(f"{path} holds no images.")
        paths += found
    return paths
