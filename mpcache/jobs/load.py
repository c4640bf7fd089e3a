"""A run or an ONNX file → a model that stays in memory."""

from pathlib import Path

import numpy as np

from mpcache.files import StrPath
from mpcache.isolation import isolated
from mpcache.model.model import Model
from mpcache.model.opening import open_model


@isolated
def load(model: StrPath, *, device: str = "auto", precision: str = "fp32") -> Model:
    """Load a run or an ONNX file once, to predict on images in memory. A run can also embed them."""
    opened = open_model(Path(model), device, precision)
    # This loads a run's backbone, and refuses a file that takes no images, before the first real request.
    opened.forward(np.ones((1, *opened.metadata.backbone.preprocessing.shape), opened.metadata.input_type))
    return opened
