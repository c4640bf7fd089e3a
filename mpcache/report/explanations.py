"""The page of `predict --explain`."""

import numpy as np
from PIL import Image

from mpcache.figures import label_text
from mpcache.report.templates import TEMPLATES
from mpcache.report.thumbnails import as_data_url
from mpcache.specs import Json

DARKEST = 0.15  # the brightness of a token that did not raise the score
BRIGHT_QUANTILE = 0.95  # so that one extreme token does not darken all the others


def map_picture(pixels: np.ndarray, token_map: np.ndarray) -> str:
    """The image, lit where the map is high."""
    raised = token_map.clip(0)
    shares = (raised / (np.quantile(raised, BRIGHT_QUANTILE) or raised.max() or 1)).clip(0, 1)
    light = Image.fromarray(shares.astype(np.float32)).resize(pixels.shape[1::-1], Image.Resampling.BILINEAR)
    return as_data_url((pixels * (DARKEST + (1 - DARKEST) * np.asarray(light)[:, :, None])).astype(np.uint8))


def explanations_page(results: Json, explained: list[tuple[Json, Json]]) -> bytes:
    """`explained` has each image's facts and pictures."""
    template = TEMPLATES.get_template("explanations.html")
    return template.render(**results, explained=explained, label_text=label_text).encode()
