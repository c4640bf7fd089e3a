"""Decoding an image file's bytes to upright 8-bit RGB."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mpcache.data.formats import (
    MAX_PIXELS,
    PILLOW_FORMATS,
    TIFF_SIGNATURES,
    UnreadableImageError,
    pillow_settings,
)
from mpcache.data.intensity import UsedRange, strips, to_eight_bits, used_range
from mpcache.errors import MpcacheError
from mpcache.specs import PixelRule

PNG_DEPTH_OFFSET = 24
SLIDE_EXTRAS = ("Thumbnail", "Label", "Macro")  # tifffile's names for the side pictures of a scanned slide
MAX_VALUES = 4 * MAX_PIXELS  # over all bands of a TIFF


class Decoded(NamedTuple):
    image: Image.Image
    used_range: UsedRange | None = None  # for an image of over 8 bits that was converted without a window


def check_header(data: bytes, rule: PixelRule) -> int:
    """Return the number of pixels. Raise those errors of `decode` that the header alone reveals."""
    with _decoder_faults():
        if data.startswith(TIFF_SIGNATURES):
            with _open_tiff(data) as tiff:
                _tiff_layout(tiff, rule)
                return tiff.pages.first.imagewidth * tiff.pages.first.imagelength
        return math.prod(_open_with_pillow(data, rule).size)


def decode(data: bytes, rule: PixelRule) -> Decoded:
    with _decoder_faults():
        if data.startswith(TIFF_SIGNATURES):
            with _open_tiff(data) as tiff:
                if layout := _tiff_layout(tiff, rule):
                    return _decode_tiff(tiff, layout, rule)
        image = _open_with_pillow(data, rule)
        if side := rule.least_jpeg_side(image.width * image.height):
            image.draft(None, (side, side))  # other formats ignore this
        if image.format == "PNG" and data[PNG_DEPTH_OFFSET] == 16:
            import imagecodecs  # Pillow keeps only the high byte of a 16-bit colour PNG

            orientation = _orientation(image)
            image.close()  # looking for EXIF data has loaded its pixels
            values = np.atleast_3d(imagecodecs.png_decode(data))
            return _from_values(values, values.shape[2] in (2, 4), orientation, rule)
        if image.format == "JPEG2000" and (rule.window or image.mode.startswith("I")):
            import imagecodecs  # Pillow stretches deep values to its own types

            if (values := np.atleast_3d(imagecodecs.jpeg2k_decode(data))).dtype != np.uint8:
                return _from_values(values, values.shape[2] in (2, 4), _orientation(image), rule)
        if image.mode.startswith(("I", "F")):
            is_stretched, values = _is_stretched_pnm(image), np.asarray(image)
            if image.format == "PPM" and image.mode == "I":  # 16 bits, which Pillow widens
                values = values.astype(np.uint16)
            decoded = _from_values(np.atleast_3d(values), False, _orientation(image), rule)
            return Decoded(decoded.image) if is_stretched else decoded  # its range would suggest a window
        ImageOps.exif_transpose(image, in_place=True)
        if not (rule.bands and image.mode == "RGBA"):  # the fourth band may be infrared
            image = _on_white(image)
        return _from_values(np.asarray(image), False, 1, rule) if rule.bands else Decoded(image)


@contextmanager
def _decoder_faults() -> Iterator[None]:
    """Turn the many exceptions that decoders raise on damaged files into UnreadableImageError."""
    try:
        with pillow_settings():
            yield
    except (MpcacheError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large() from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("not an image in a supported format") from None
    except Exception as error:
        raise UnreadableImageError(f"cannot be decoded: {error}") from None


def _too_large() -> UnreadableImageError:
    return UnreadableImageError(f"too large: the limit is {MAX_PIXELS:,} pixels")


def _open_with_pillow(data: bytes, rule: PixelRule) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise _too_large()
    if rule.window and _is_stretched_pnm(image):
        raise MpcacheError("--window cannot apply to this PNM file of over 8 bits. Save it as PNG or TIFF.")
    return image


def _is_stretched_pnm(image: Any) -> bool:
    """Whether Pillow rescales this PNM file by its stated maximum: any of over 8 bits but full-range grey."""
    if image.format != "PPM" or not isinstance(settings := image.tile[0].args, tuple):
        return False
    return settings[-1] > 255 and (image.mode, settings[-1]) != ("I", 65535)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _on_white(image: Image.Image) -> Image.Image:
    """Flatten onto white. Dropping alpha would turn a black drawing on a clear background all black."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    flat = Image.new("RGB", image.size)
    for rows in strips(image.height, image.width):
        strip = image.crop((0, rows.start, image.width, rows.stop)).convert("RGBA")
        flat.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), (0, rows.start))
    return flat


def _from_values(values: np.ndarray, has_alpha: bool, orientation: int, rule: PixelRule) -> Decoded:
    """Convert an array [height, width, bands] to upright 8-bit RGB. Alpha, if any, is the last band."""
    if rule.bands:
        _require_bands(values.shape[2], rule)
        colour, has_alpha = values[:, :, [band - 1 for band in rule.bands]], False
    else:
        colour = values[:, :, :-1] if has_alpha else values
    used = None if rule.window else used_range(colour)
    height, width = values.shape[:2]
    image = Image.new("RGB", (width, height))
    for rows in strips(height, width):
        pixels = to_eight_bits(colour[rows], rule.window)
        strip = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
        if has_alpha:
            strip.putalpha(Image.fromarray(to_eight_bits(values[rows, :, -1], None)))
        image.paste(_on_white(strip), (0, rows.start))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return Decoded(image, used)


def _require_bands(count: int, rule: PixelRule) -> None:
    if rule.bands is None:
        raise MpcacheError(
            f"it has {count} bands or pages. Choose one or three when extracting, such as --bands 1,2,3."
        )
    if max(rule.bands) > count:
        raise MpcacheError(f"--bands asks for band {max(rule.bands)}, but it has only {count}.")


class _TiffLayout(NamedTuple):
    image_axes: tuple[int, int]  # of height and width
    has_alpha: bool


def _open_tiff(data: bytes) -> Any:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(data))


def _tiff_layout(tiff: Any, rule: PixelRule) -> _TiffLayout | None:
    """Check a TIFF and find its layout, or return None to use Pillow: for palette, CMYK, YCbCr or 1-bit."""
    series, page = tiff.series[0], tiff.pages.first
    shape, axes = series.shape, (series.axes.index("Y"), series.axes.index("X"))
    if series.axes == "QYX" and shape[2] < min(shape[:2]):
        axes = (0, 1)  # tifffile stores a [height, width, bands] array as one page for each row
    pixels = shape[axes[0]] * shape[axes[1]]
    if pixels > MAX_PIXELS or series.size > MAX_VALUES:
        raise _too_large()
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
        _require_bands(bands, rule)
    return _TiffLayout(axes, has_alpha)


def _decode_tiff(tiff: Any, layout: _TiffLayout, rule: PixelRule) -> Decoded:
    values = np.moveaxis(tiff.series[0].asarray(), layout.image_axes, (0, 1))
    orientation = int(tiff.pages.first.tags.valueof("Orientation", 1))
    values = values.reshape(*values.shape[:2], -1)
    if layout.has_alpha and not rule.bands:
        # Many writers tag any fourth band as alpha, infrared too. Real alpha is mostly clear or opaque.
        last = values[:, :, -1]
        opaque = last == (1 if last.dtype.kind == "f" else np.iinfo(last.dtype).max)
        if not opaque.any() or (opaque | (last == 0)).mean() < 0.5:
            _require_bands(values.shape[2], rule)
    return _from_values(values, layout.has_alpha, orientation, rule)
