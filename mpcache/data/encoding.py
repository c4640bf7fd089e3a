"""Images that a program holds, as the bytes of a lossless file. They are then read like any other image."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from mpcache.data.formats import UnreadableImageError
from mpcache.data.rgb import orientation_of
from mpcache.data.samples import FileReader

CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
PNG_MODES = ("LA", "RGBA", "P")  # a TIFF would lose their transparency, or make a fourth band of it
PLAIN_TYPES = ("uint8", "uint16", "int16")


def encoded(image: Any) -> bytes:
    """Take a path, a file's bytes, a PIL image, an array or a tensor."""
    if isinstance(image, Mapping) and image.keys() == {"bytes", "path"}:  # Hugging Face's, before decoding
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        return FileReader(Path()).read(os.fspath(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return _from_pillow(image)
    if hasattr(image, "detach"):  # a tensor; NumPy has no bfloat16
        image = (image.float() if image.is_floating_point() else image).detach().cpu()
    if hasattr(image, "__array__"):
        return _from_array(np.asarray(image))
    raise UnreadableImageError(f"a {type(image).__name__}, not a path, bytes, a PIL image or an array")


def _from_pillow(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.load()  # Pillow turns a TIFF upright as it loads it
    exif, profile = Image.Exif(), image.info.get("icc_profile")
    exif[ExifTags.Base.Orientation] = orientation = orientation_of(image)
    if image.mode in ("L", "RGB") and not (profile or orientation > 1 or image.has_transparency_data):
        return _from_array(np.asarray(image))
    is_png = image.mode in PNG_MODES or image.has_transparency_data
    options = {"format": "PNG", "compress_level": 0} if is_png else {"format": "TIFF", "compression": "raw"}
    image = image.convert("RGB") if image.mode in ("YCbCr", "HSV") else image.copy()
    image.save(file, exif=exif.tobytes(), icc_profile=profile, **options)
    return file.getvalue()


def _from_array(values: np.ndarray) -> bytes:
    import tifffile

    if values.ndim not in (2, 3) or not values.size:
        raise UnreadableImageError(f"an array of shape {values.shape}, not [height, width, channels]")
    if values.dtype.kind == "f" and np.isnan(values).all():
        raise UnreadableImageError("an array that holds only NaN")
    values = np.atleast_3d(values)
    if values.shape[2] not in CHANNELS and len(values) < min(values.shape[1:]):  # as in PyTorch
        values = np.moveaxis(values, 0, 2)
    if values.dtype.kind != "f" and values.dtype.name not in PLAIN_TYPES:
        raise UnreadableImageError(f"an array of {values.dtype}; convert it to uint8")
    file, (height, width, bands) = io.BytesIO(), values.shape
    if values.dtype == np.uint8 and bands == 4:
        return _from_pillow(Image.fromarray(values))
    if values.dtype == np.uint8 and bands in CHANNELS:  # PGM or PPM, which take no time to write and read
        return f"P{5 if bands == 1 else 6} {width} {height} 255\n".encode() + values.tobytes()
    layout: dict[str, Any] = {
        "photometric": "rgb" if bands == 3 else "minisblack",
        "planarconfig": "contig" if bands > 1 else None,
    }
    tifffile.imwrite(file, values[:, :, 0] if bands == 1 else values, metadata=None, **layout)
    return file.getvalue()
