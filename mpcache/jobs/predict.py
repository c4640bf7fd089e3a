"""Images → labels."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mpcache.data.dataset import Skipped
from mpcache.data.folders import find_images
from mpcache.data.loader import Request
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.errors import MpcacheError, require_at_least
from mpcache.files import StrPath
from mpcache.jobs.classifiers import classify_files, open_classifier
from mpcache.specs import MULTILABEL, REGRESSION, Json
from mpcache.training.metrics import probabilities_of, require_finite


def predict(
    model: StrPath,
    images: StrPath | Iterable[StrPath],
    *,
    top_k: int | None = None,
    device: str = "auto",
    precision: str = "fp32",
    strict: bool = False,
) -> Json:
    """Classify image files, and all images below folders, with a run or an ONNX file.

    Probabilities are sorted, largest first; `top_k` keeps only that many. A multi-label model gives
    `labels`, those that are more likely than not, in place of `label`. A regression gives only `values`.
    """
    require_at_least(1, top_k=top_k)
    paths = _image_paths([images] if isinstance(images, str | os.PathLike) else images)
    classifier = open_classifier(Path(model), device, precision)
    predictions: list[Json] = []
    skipped: list[Skipped] = []
    for positions, logits in classify_files(classifier, Path(), [Request(path) for path in paths], skipped):
        require_finite(logits)
        described = _describe(classifier.task, classifier.classes, logits, top_k)
        predictions += [{"path": paths[i], **entry} for i, entry in zip(positions, described, strict=True)]
    refuse_skipped(Path(), skipped, strict=strict, any_left=bool(predictions))
    report_skipped(skipped)
    return {"predictions": predictions, "skipped": [skip._asdict() for skip in skipped]}


def _describe(task: str, classes: list[str], outputs: np.ndarray, top_k: int | None) -> Iterator[Json]:
    if task == REGRESSION:
        yield from ({"values": dict(zip(classes, row, strict=True))} for row in outputs.tolist())
        return
    for logits, shares in zip(outputs, probabilities_of(task, outputs), strict=True):
        order = np.argsort(-logits, stable=True)
        ranked = {classes[i]: float(shares[i]) for i in order[:top_k]}
        if task == MULTILABEL:
            yield {"labels": [classes[i] for i in order if logits[i] > 0], "probabilities": ranked}
        else:
            yield {"label": classes[order[0]], "probabilities": ranked}


def _image_paths(given: Iterable[StrPath]) -> list[str]:
    paths = []
    for path in map(Path, given):
        if not path.exists():
            raise MpcacheError(f"{path} does not exist.")
        found = [str(path / inside) for inside in find_images(path)] if path.is_dir() else [str(path)]
        if not found:
            raise MpcacheError(f"{path} holds no images.")
        paths += found
    return paths
