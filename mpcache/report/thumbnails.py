"""Small copies of images, cropped as the model saw them."""

import base64
import io

import numpy as np
from PIL import Image

from mpcache.data.dataset import Dataset, Item
from mpcache.data.loader import Loader, Request
from mpcache.specs import Preprocessing

SIDE = 160


def thumbnail(dataset: Dataset, item: Item, preprocessing: Preprocessing) -> str | None:
    """Return a thumbnail as a data URL, or None if the file is gone or has changed since it was scored."""
    batch = Loader(dataset.reader, preprocessing, rule_is_fixed=True).load([Request(item.path, item.content)])
    return None if batch.failures else as_data_url(batch.pixels[0])


def as_data_url(pixels: np.ndarray) -> str:
    image, file = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((SIDE, SIDE))
    image.save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
