"""Images → labels."""

import os
from collections.abc import Iterable
from pathlib import Path

from mpcache import files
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
    device: str = "auto",
    precision: str = "fp32",
    strict: bool = False,
    force: bool = False,
) -> Json:
    """Classify image files, and all images below folders, with a run or an ONNX file.

    Probabilities are sorted, largest first; `top_k` keeps only that many. A multi-label model gives
    `labels`, those that are more likely than not, in place of `label`. A regression gives only `values`.

    With an `output` (.csv or .jsonl), each finished batch is written there, and `predictions` is None.
    """
    given = [images] if isinstance(images, str | os.PathLike) else images
    predictions = None
    if output is None:
        predictor = Predictor(Path(model), given, top_k, device, precision, strict)
        predictions = [prediction.as_json(top_k) for batch in predictor.batches() for prediction in batch]
    else:
        require_room_for_predictions(Path(output), force)
        predictor = Predictor(Path(model), given, top_k, device, precision, strict)
        with files.sole_writer(Path(output)):
            write_predictions(Path(output), predictor)
    return {
        "predictions": predictions,
        "output": None if output is None else os.fspath(output),
        "images": predictor.finished,
        "skipped": [skip._asdict() for skip in predictor.skipped],
    }
