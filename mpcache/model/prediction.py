"""One image's prediction."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpcache.export.metadata import Metadata
from mpcache.specs import Json
from mpcache.tasks.task import Task, require_finite


class Outputs(NamedTuple):
    """What a model gives for a batch."""

    values: np.ndarray  # logits, or a regression's values
    novelty: np.ndarray | None = None  # [batch], if the model has that score
    summary: np.ndarray | None = None  # an ONNX file does not give it

    @classmethod
    def join(cls, batches: list["Outputs"], order: np.ndarray) -> "Outputs":
        columns = zip(*batches, strict=True)
        joined: list[Any] = [None if parts[0] is None else np.concatenate(parts)[order] for parts in columns]
        return cls(*joined)


class Prediction(NamedTuple):
    path: str | None  # None for an image in memory
    task: Task
    classes: list[str]
    outputs: np.ndarray  # logits, or a regression's values
    probabilities: np.ndarray  # empty for a regression
    confidence: float | None
    novelty: float | None
    abstained: bool | None  # None if no threshold was set
    text: tuple[str, ...] = ()  # what a model of text was given

    @property
    def labels(self) -> list[str]:
        """The predicted class or, with several labels, those that are more likely than not."""
        if self.task.has_one_label:
            return [self.classes[self.outputs.argmax()]]
        return list(self.ranked(int((self.outputs > 0).sum())))

    @property
    def remarks(self) -> Json:
        """The entries that only some predictions have."""
        entries: Json = {"abstained": self.abstained, "novelty": self.novelty}
        entries |= zip(("text", "text_pair"), self.text, strict=False)
        return {name: value for name, value in entries.items() if value is not None}

    def ranked(self, count: int | None) -> dict[str, float]:
        """The most likely classes, with their probabilities."""
        order = np.argsort(-self.outputs, stable=True)[:count]
        return dict(zip((self.classes[i] for i in order), self.probabilities[order].tolist(), strict=True))

    def as_json(self, top_k: int | None) -> Json:
        answer: Json
        if not self.task.has_classes:
            answer = {"values": dict(zip(self.classes, self.outputs.tolist(), strict=True))}
        else:
            key, labels = ("label", self.labels[0]) if self.task.has_one_label else ("labels", self.labels)
            answer = {key: None if self.abstained else labels, "probabilities": self.ranked(top_k)}
        return {"path": self.path, **answer, **self.remarks}


def make_predictions(
    metadata: Metadata, paths: Sequence[str | None], outputs: Outputs, min_confidence: float | None
) -> list[Prediction]:
    task = metadata.task
    values = outputs.values
    require_finite(values)
    missing = [None] * len(values)
    probabilities = task.probabilities(values) if task.has_classes else values[:, :0]
    confidences = task.confidence(probabilities).tolist() if task.has_classes else missing
    novelties = missing if outputs.novelty is None else outputs.novelty.tolist()
    abstained = missing if min_confidence is None else (np.array(confidences) < min_confidence).tolist()
    rows = zip(paths, values, probabilities, confidences, novelties, abstained, strict=True)
    return [Prediction(path, task, metadata.classes, *rest) for path, *rest in rows]
