"""Predictions as CSV or JSON Lines. Each batch is written whole, so a stopped run leaves complete rows."""

import json
import os
import re
from collections.abc import Generator
from contextlib import AbstractContextManager, suppress
from itertools import chain
from pathlib import Path

from mpcache.errors import MpcacheError
from mpcache.interrupts import ctrl_c_deferred
from mpcache.model.prediction import Prediction
from mpcache.outputs import InspectedKind, Output, claim, file_digest
from mpcache.paths import notes_on
from mpcache.progress import log
from mpcache.report.spreadsheets import as_csv, inert_path
from mpcache.specs import Json

SUFFIXES = (".csv", ".jsonl")
# A spreadsheet that saves our file again drops the quotes, so --force spares the user's edits.
OWN_CSV_HEADER = re.compile(
    rb'"path"(,"labels?","confidence"(,"class_\d+","probability_\d+")*|(,"predicted_([^"]|"")*")+)'
    rb'(,"abstained")?(,"novelty")?(,"text")?(,"text_pair")?\r\n'
)
OWN_JSON_KEYS = [
    ["path", "label", "probabilities", "confidence"],
    ["path", "labels", "probabilities", "confidence"],
    ["path", "values"],
]
REMARKS = ("abstained", "novelty", "text", "text_pair")
MAX_LINE_BYTES = 100_000_000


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
    written = size = 0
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
        return as_csv([_csv_row(one, top_k) | one.remarks for one in batch], with_header)
    return "".join(json.dumps(_json_row(prediction, top_k)) + "\n" for prediction in batch).encode()


def _json_row(prediction: Prediction, top_k: int | None) -> Json:
    row = prediction.as_json(top_k)
    return row | {"confidence": prediction.confidence} if prediction.task.has_classes else row


def _csv_row(prediction: Prediction, top_k: int | None) -> Json:
    row: Json = {"path": inert_path(str(prediction.path))}
    if not prediction.task.has_classes:
        return row | {
            f"predicted_{name}": value for name, value in prediction.as_json(None)["values"].items()
        }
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
    if not _is_own(path):
        return None
    digest = _digest_file(path)
    return ["changes"] if digest.is_file() and digest.read_text() != file_digest(path) else []


def _is_own(path: Path) -> bool:
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(MAX_LINE_BYTES), b"")
        if path.suffix.lower() == ".csv":
            return bool(OWN_CSV_HEADER.fullmatch(next(lines)))
        return all(map(_is_own_json, lines))


def _is_own_json(line: bytes) -> bool:
    try:
        row = json.loads(line)
        keys = [key for key in row if key not in REMARKS]
        return keys in OWN_JSON_KEYS and isinstance(row.get("values", row.get("probabilities")), dict)
    except (AttributeError, RecursionError, TypeError, ValueError):
        return not line.endswith(b"\n") and line.startswith(b'{"path": ')  # cut off by a kill
