"""Images → labels."""

import os
from collections.abc import Iterable
from pathlib import Path

from mpcache import files
from mpcache.errors import MpcacheError
from mpcache.files import StrPath
from mpcache.inference.prediction_files import require_room_for_predictions, write_predictions
from mpcache.inference.predictor import Predictor
from mpcache.isolation import isolated
from mpcache.specs import Json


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
    given = [images] if isinstance(images, str | os.PathLike) else images
    if output is not None:
        require_room_for_predictions(Path(output), force)
        if explain is not None and Path(output).resolve().is_relative_to(Path(explain).resolve()):
            raise MpcacheError(f"--explain replaces all of {explain}. Give -o a file outside it.")
    predictor = Predictor(Path(model), given, top_k, min_confidence, device, precision, strict, text_column)
    batches, predictions, page = predictor.batches(), None, None
    if explain is not None:
        from mpcache.inference.explaining import Explainer  # an ONNX file does without torch

        explainer = Explainer(Path(model), predictor, Path(explain), force)
        batches, page = explainer.following(batches), explainer.page
    if output is None:
        predictions = [prediction.as_json(top_k) for batch in batches for prediction in batch]
    else:
        with files.sole_writer(Path(output)):
            write_predictions(Path(output), batches, top_k)
    return {
        "predictions": predictions,
        "output": None if output is None else os.fspath(output),
        "explanations": page and str(page),
        "images": predictor.finished,
        "skipped": [skip._asdict() for skip in predictor.skipped],
    }
