"""A run or an ONNX file → a model that stays in memory."""

from pathlib import Path

import numpy as np

from mpcache.files import StrPath
from mpcache.inference.loaded_model import LoadedModel
from mpcache.inference.opening import open_classifier
from mpcache.isolation import isolated


@isolated
def load(model: StrPath, *, device: str = "auto", precision: str = "fp32") -> LoadedModel:
    """Load a run or an ONNX file once, to predict on images in memory. A run can also embed them."""
    classifier = open_classifier(Path(model), device, precision)
    # This loads a run's backbone, and refuses a file that takes no images, before the first real request.
    kind = np.int64 if classifier.tokenizer else np.uint8
    classifier.from_pixels(np.ones((1, *classifier.backbone.preprocessing.shape), kind))
    return LoadedModel(classifier, getattr(classifier, "run", None))
