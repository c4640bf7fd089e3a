"""The pages' templates, in which all text is escaped, and their thumbnails."""

import base64
import io

import jinja2
import numpy as np
from PIL import Image

from mpcache.data.dataset import Dataset, Item
from mpcache.data.images.loader import Loader, Request
from mpcache.runtime.display import TITLES, metric_text, printable
from mpcache.runtime.paths import without_absolute_paths
from mpcache.runtime.version import __version__
from mpcache.specs import Preprocessing

THUMBNAIL_SIDE = 160
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("mpcache.report", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters["text"] = lambda value: printable(without_absolute_paths(str(value)))
TEMPLATES.globals |= {"figure": metric_text, "titles": TITLES, "version": __version__}


def thumbnail(
    dataset: Dataset, item: Item, preprocessing: Preprocessing, side: int = THUMBNAIL_SIDE
) -> str | None:
    """Return a thumbnail as a data URL, or None if the file is gone or has changed since it was scored."""
    loader = Loader(dataset.reader, preprocessing, window_is_fixed=True)
    batch = loader.load([Request(item.path, item.content)])
    return None if batch.failures else as_data_url(batch.pixels[0], side)


def as_data_url(pixels: np.ndarray, side: int = THUMBNAIL_SIDE) -> str:
    image = Image.fromarray(pixels)
    file = io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
