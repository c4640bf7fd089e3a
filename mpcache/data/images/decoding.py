"""Decoding an image file's bytes to upright 8-bit RGB."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mpcache.data.formats import (
    MAX_VALUES,
    PILLOW_FORMATS,
    TIFF_SIGNATURES,
    UnreadableImageError,
    is_dicom,
    is_heic,
    pillow_settings,
    require_pixels_within_limit,
    too_large,
)
from mpcache.data.images.dicom import decode_dicom, lacks_window, open_dicom, patient_hash
from mpcache.data.images.rgb import Decoded, from_image, from_values, read_orientation, require_bands
from mpcache.errors import MpcacheError, import_extra
from mpcache.specs import Decoding

SLIDE_EXTRAS = ("Thumbnail", "Label", "Macro")  # tifffile's names for the side pictures of a scanned slide
PNG_DEPTH_OFFSET = 24
JPEG_FORMATS = ("JPEG", "MPO")
END_OF_JPEG = b"\xff\xd9"
MISSING_FRACTION = 0.1  # of a JPEG that is cut short, and is still used
FILLING_GREY = 128


class TiffLayout(NamedTuple):
    image_axes: tuple[int, int]  # of height and width
    has_alpha: bool


def _open_tiff(data: bytes) -> Any:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(data))


def _tiff_layout(tiff: Any, decoding: Decoding) -> TiffLayout | None:
    """Check a TIFF and find its layout, or return None to use Pillow: for palette, CMYK, YCbCr or 1-bit."""
    series = tiff.series[0]
    page = tiff.pages.first
    shape = series.shape
    axes = (series.axes.index("Y"), series.axes.index("X"))
    if series.axes == "QYX" and shape[2] < min(shape[:2]):
        axes = (0, 1)  # tifffile stores a [height, width, bands] array as one page for each row
    pixels = shape[axes[0]] * shape[axes[1]]
    require_pixels_within_limit(pixels)
    if series.size > MAX_VALUES:
        raise too_large()
    bands = series.size // pixels
    is_for_pillow = page.photometric.name not in ("MINISBLACK", "RGB") or page.bitspersample < 8
    others = [other.keyframe for other in tiff.series[1:] if other.name not in SLIDE_EXTRAS]
    has_colour_pages = page.photometric.name == "RGB" and not decoding.bands
    has_other_pictures = not all(other.is_reduced or other.is_mask for other in others)
    if has_other_pictures or (series.size > page.size and (is_for_pillow or has_colour_pages)):
        raise UnreadableImageError("its pages are separate pictures; save each in a file of its own")
    if is_for_pillow:
        if page.bitspersample > 8:
            raise UnreadableImageError(f"a {page.photometric.name} TIFF of over 8 bits is not supported")
        return None
    has_alpha = bands in (2, 4) and [int(kind) for kind in page.extrasamples][-1:] in ([1], [2])
    is_picture = bands - has_alpha == (3 if page.photometric.name == "RGB" else 1)
    if decoding.bands or not is_picture:
        require_bands(bands, decoding)
    return TiffLayout(axes, has_alpha)


def _decode_tiff(tiff: Any, layout: TiffLayout, decoding: Decoding) -> Decoded:
    values = np.moveaxis(tiff.series[0].asarray(), layout.image_axes, (0, 1))
    orientation = int(tiff.pages.first.tags.valueof("Orientation", 1))
    values = values.reshape(*values.shape[:2], -1)
    if layout.has_alpha and not decoding.bands:
        # Many writers tag any fourth band as alpha, infrared too. Real alpha is mostly clear or opaque.
        last = values[:, :, -1]
        opaque = last == (1 if last.dtype.kind == "f" else np.iinfo(last.dtype).max)
        if not opaque.any() or (opaque | (last == 0)).mean() < 0.5:
            require_bands(values.shape[2], decoding)
    return from_values(values, layout.has_alpha, orientation, decoding, tiff.pages.first.iccprofile)


class Header(NamedTuple):
    pixels: int
    may_need_window: bool  # it may have over 8 bits, and does not say which values to show
    patient: str = ""


def check_header(data: bytes, decoding: Decoding) -> Header:
    """Raise those errors of `decode` that the header alone reveals."""
    with _decoder_faults(data):
        if is_dicom(data):
            scan = open_dicom(data)
            return Header(scan.Columns * scan.Rows, lacks_window(scan), patient_hash(scan))
        if is_heic(data):
            return Header(math.prod(_open_heic(data).size), False)
        if data.startswith(TIFF_SIGNATURES):
            with _open_tiff(data) as tiff:
                _tiff_layout(tiff, decoding)
                return Header(tiff.series[0].size, tiff.series[0].dtype.itemsize > 1)
        image = _open_with_pillow(data, decoding)
        is_deep = image.format == "PNG" and data[PNG_DEPTH_OFFSET] == 16
        is_deep |= image.format == "JPEG2000" or image.mode.startswith(("I", "F"))
        return Header(math.prod(image.size), is_deep and not _is_stretched_pnm(image))


def decode(data: bytes, decoding: Decoding) -> Decoded:
    with _decoder_faults(data):
        if is_dicom(data):
            return decode_dicom(open_dicom(data), decoding)
        if is_heic(data):  # the library turns it upright, and clears its EXIF orientation
            return from_image(_open_heic(data).to_pillow(), decoding)
        if data.startswith(TIFF_SIGNATURES):
            with _open_tiff(data) as tiff:
                if layout := _tiff_layout(tiff, decoding):
                    return _decode_tiff(tiff, layout, decoding)
        image = _open_with_pillow(data, decoding)
        if image.format in JPEG_FORMATS:
            return _decode_jpeg(image, data, decoding)
        profile = image.info.get("icc_profile")
        if image.format == "PNG" and data[PNG_DEPTH_OFFSET] == 16:
            import imagecodecs  # Pillow keeps only the high byte of a 16-bit colour PNG

            orientation = read_orientation(image)
            image.close()  # looking for EXIF data has loaded its pixels
            values = np.atleast_3d(imagecodecs.png_decode(data))
            return from_values(values, values.shape[2] in (2, 4), orientation, decoding, profile)
        if image.format == "JPEG2000" and (decoding.window or image.mode.startswith("I")):
            import imagecodecs  # Pillow stretches deep values to its own types

            values = np.atleast_3d(imagecodecs.jpeg2k_decode(data))
            if values.dtype != np.uint8:
                return from_values(values, values.shape[2] in (2, 4), read_orientation(image), decoding)
        if image.mode.startswith(("I", "F")):
            is_stretched = _is_stretched_pnm(image)
            values = np.asarray(image)
            if image.format == "PPM" and image.mode == "I":  # 16 bits, which Pillow widens
                values = values.astype(np.uint16)
            decoded = from_values(np.atleast_3d(values), False, read_orientation(image), decoding)
            return Decoded(decoded.image) if is_stretched else decoded  # its range would suggest a window
        return from_image(image, decoding)


def _decode_jpeg(image: Image.Image, data: bytes, decoding: Decoding) -> Decoded:
    try:
        return from_image(image, decoding)
    except OSError as error:
        if "truncated" not in str(error):
            raise
    image = _open_with_pillow(data + END_OF_JPEG, decoding)  # the decoder then fills the rest with grey
    pixels = np.asarray(image.convert("L"))
    is_grey = (pixels >= FILLING_GREY - 1) & (pixels <= FILLING_GREY + 1)
    rows = int(is_grey[::-1, -1].cumprod().sum())  # the filling reaches the right edge in each of its rows
    missing = is_grey[image.height - rows :].sum() / is_grey.size
    if missing > MISSING_FRACTION:
        raise UnreadableImageError(f"truncated: {missing:.0%} of the picture is missing")
    return from_image(image, decoding)._replace(is_cut_short=True)


@contextmanager
def _decoder_faults(data: bytes) -> Iterator[None]:
    """Turn the many exceptions that decoders raise on damaged files into UnreadableImageError."""
    try:
        with pillow_settings():
            yield
    except (MpcacheError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise too_large() from None
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("not an image in a supported format") from None
    except Exception as error:
        problem = "cannot be decoded"
        if is_dicom(data) or is_heic(data):
            problem = f"a {'DICOM' if is_dicom(data) else 'HEIC'} file that is damaged or {problem}"
        raise UnreadableImageError(f"{problem}: {' '.join(str(error).split()).rstrip('.')}") from None


def _open_heic(data: bytes) -> Any:
    """Open the file directly. Registering the library with Pillow would change the caller's program too."""
    library = import_extra("pillow_heif", "heic", "a HEIC photo", UnreadableImageError)
    heic = library.open_heif(io.BytesIO(data))
    require_pixels_within_limit(math.prod(heic.size))
    return heic


def _open_with_pillow(data: bytes, decoding: Decoding) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=PILLOW_FORMATS)
    require_pixels_within_limit(image.width * image.height)
    if decoding.window and _is_stretched_pnm(image):
        raise MpcacheError("--window cannot apply to this PNM file of over 8 bits. Save it as PNG or TIFF.")
    if side := decoding.least_jpeg_side(image.width * image.height):
        image.draft(None, (side, side))  # other formats ignore this
    return image


def _is_stretched_pnm(image: Any) -> bool:
    """Whether Pillow rescales this PNM file by its stated maximum: any of over 8 bits but full-range grey."""
    settings = image.tile[0].args if image.format == "PPM" else None
    return isinstance(settings, tuple) and settings[-1] > 255 and (image.mode, settings[-1]) != ("I", 65535)
