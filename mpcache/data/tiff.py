"""Reading TIFF files of any depth and any number of bands."""

import io
from typing import Any, NamedTuple

import numpy as np

from mpcache.data.formats import MAX_PIXELS, MAX_VALUES, UnreadableImageError, too_large
from mpcache.data.rgb import Decoded, from_values, require_bands
from mpcache.specs import PixelRule

SLIDE_EXTRAS = ("Thumbnail", "Label", "Macro")  # tifffile's names for the side pictures of a scanned slide


class TiffLayout(NamedTuple):
    image_axes: tuple[int, int]  # of height and width
    has_alpha: bool


def open_tiff(data: bytes) -> Any:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(data))


def tiff_layout(tiff: Any, rule: PixelRule) -> TiffLayout | None:
    """Check a TIFF and find its layout, or return None to use Pillow: for palette, CMYK, YCbCr or 1-bit."""
    series, page = tiff.series[0], tiff.pages.first
    shape, axes = series.shape, (series.axes.index("Y"), series.axes.index("X"))
    if series.axes == "QYX" and shape[2] < min(shape[:2]):
        axes = (0, 1)  # tifffile stores a [height, width, bands] array as one page for each row
    pixels = shape[axes[0]] * shape[axes[1]]
    if pixels > MAX_PIXELS or series.size > MAX_VALUES:
        raise too_large()
    bands = series.size // pixels
    is_for_pillow = page.photometric.name not in ("MINISBLACK", "RGB") or page.bitspersample < 8
    others = [other.keyframe for other in tiff.series[1:] if other.name not in SLIDE_EXTRAS]
    has_colour_pages = page.photometric.name == "RGB" and not rule.bands
    if any(not (p.is_reduced or p.is_mask) for p in others) or (
        series.size > page.size and (is_for_pillow or has_colour_pages)
    ):
        raise UnreadableImageError("its pages are separate pictures; save each in a file of its own")
    if is_for_pillow:
        if page.bitspersample > 8:
            raise UnreadableImageError(f"a {page.photometric.name} TIFF of over 8 bits is not supported")
        return None
    has_alpha = bands in (2, 4) and [int(kind) for kind in page.extrasamples][-1:] in ([1], [2])
    is_picture = bands - has_alpha == (3 if page.photometric.name == "RGB" else 1)
    if rule.bands or not is_picture:
        require_bands(bands, rule)
    return TiffLayout(axes, has_alpha)


def decode_tiff(tiff: Any, layout: TiffLayout, rule: PixelRule) -> Decoded:
    values = np.moveaxis(tiff.series[0].asarray(), layout.image_axes, (0, 1))
    orientation = int(tiff.pages.first.tags.valueof("Orientation", 1))
    values = values.reshape(*values.shape[:2], -1)
    if layout.has_alpha and not rule.bands:
        # Many writers tag any fourth band as alpha, infrared too. Real alpha is mostly clear or opaque.
        last = values[:, :, -1]
        opaque = last == (1 if last.dtype.kind == "f" else np.iinfo(last.dtype).max)
        if not opaque.any() or (opaque | (last == 0)).mean() < 0.5:
            require_bands(values.shape[2], rule)
    return from_values(values, layout.has_alpha, orientation, rule, tiff.pages.first.iccprofile)
