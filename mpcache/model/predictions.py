"""Predictions, and their CSV or JSON Lines files. Each batch is written whole."""

import json
import os
import re
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpcache.errors import MpcacheError
from mpcache.export.metadata import Metadata
from mpcache.report.cells import as_csv, inert_path
from mpcache.runtime.host import ctrl_c_deferred
from mpcache.runtime.outputs import InspectedKind, Output, claim, file_digest
from mpcache.runtime.paths import notes_on
from mpcache.runtime.progress import log
from mpcache.specs import Json
from mpcache.tasks.task import Task, require_finite

SUFFIXES = (".csv", ".jsonl")
REMARKS = ("abstained", "novelty", "text", "text_pair")  # in the order of their columns
# A spreadsheet that saves our file again drops the quotes, so --force spares the user's edits.
CSV_HEADER = re.compile(
    rb'"path"(,"labels?","confidence"(,"class_\d+","probability_\d+")*|(,"predicted_([^"]|"")*")+)'
    + "".join(f'(,"{name}")?' for name in REMARKS).encode()
    + b"\r\n"
)
JSON_KEYS = [
    ["path", "label", "probabilities", "confidence"],
    ["path", "labels", "probabilities", "confidence"],
    ["path", "values"],
]
MAX_LINE_BYTES = 100_000_000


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
        if self.task.has_classes:
            key = "label" if self.task.has_one_label else "labels"
            labels = self.labels[0] if self.task.has_one_label else self.labels
            answer = {key: None if self.abstained else labels, "probabilities": self.ranked(top_k)}
        else:
            answer = {"values": dict(zip(self.classes, self.outputs.tolist(), strict=True))}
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


def claim_predictions(path: Path, force: bool) -> AbstractContextManager[Output]:
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise MpcacheError(f"{path} cannot hold the predictions: give -o a file that ends in .csv or .jsonl.")
    return claim(path, InspectedKind("a file of predictions", _users_work), force)


def write_predictions(
    path: Path, batches: Generator[list[Prediction], None, None], top_k: int | None
) -> None:
    first = next(batches, None)  # an earlier file stays until the model has been seen to work
    if first is None:
        raise MpcacheError(f"No images were given, so there is nothing to write to {path}.")
    written = 0
    size = 0
    with suppress(OSError):
        _digest_file(path).unlink()
    try:
        with path.open("wb", buffering=0) as file:
            for batch in chain([first], batches):
                content = _encoded(path, batch, top_k, with_header=written == 0)
                with ctrl_c_deferred():
                    while content:  # a write to a nearly full disk takes only a part
                        content = content[file.write(content) :]
                    written += len(batch)
                    size = file.tell()
    except BaseException:
        if written:
            os.truncate(path, size)
            log.warning("%s keeps the predictions for the first %s images.", path, f"{written:,}")
        raise
    with suppress(OSError):  # the checks of its contents remain
        _digest_file(path).parent.mkdir(parents=True, exist_ok=True)
        _digest_file(path).write_text(file_digest(path))


def _encoded(path: Path, batch: list[Prediction], top_k: int | None, with_header: bool) -> bytes:
    if path.suffix.lower() == ".csv":
        return as_csv([_csv_row(prediction, top_k) | prediction.remarks for prediction in batch], with_header)
    return "".join(json.dumps(_json_row(prediction, top_k)) + "\n" for prediction in batch).encode()


def _json_row(prediction: Prediction, top_k: int | None) -> Json:
    row = prediction.as_json(top_k)
    return row | {"confidence": prediction.confidence} if prediction.task.has_classes else row


def _csv_row(prediction: Prediction, top_k: int | None) -> Json:
    row: Json = {"path": inert_path(str(prediction.path))}
    if not prediction.task.has_classes:
        values = prediction.as_json(None)["values"]
        return row | {f"predicted_{name}": value for name, value in values.items()}
    labels = prediction.labels
    if prediction.abstained:
        row["label" if prediction.task.has_one_label else "labels"] = None
    elif prediction.task.has_one_label:
        row["label"] = labels[0]
    elif any(";" in name for name in prediction.classes):
        row["labels"] = json.dumps(labels, ensure_ascii=False)
    else:
        row["labels"] = ";".join(labels)
    row["confidence"] = prediction.confidence
    for place, (name, probability) in enumerate(prediction.ranked(top_k).items() if top_k else (), 1):
        row |= {f"class_{place}": name, f"probability_{place}": probability}
    return row


def _digest_file(path: Path) -> Path:
    """A table has no room for its own digest, so that is kept with the user's other cached files."""
    return notes_on(path.resolve(), "digests")


def _users_work(path: Path) -> list[str] | None:
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(MAX_LINE_BYTES), b"")
        is_csv = path.suffix.lower() == ".csv"
        is_ours = CSV_HEADER.fullmatch(next(lines)) if is_csv else all(map(_is_prediction, lines))
    if not is_ours:
        return None
    digest = _digest_file(path)
    return ["changes"] if digest.is_file() and digest.read_text() != file_digest(path) else []


def _is_prediction(line: bytes) -> bool:
    try:
        row = json.loads(line)
        keys = [key for key in row if key not in REMARKS]
        return keys in JSON_KEYS and isinstance(row.get("values", row.get("probabilities")), dict)
    except (AttributeError, RecursionError, TypeError, ValueError):
        return not line.endswith(b"\n") and line.startswith(b'{"path": ')  # cut off by a kill
