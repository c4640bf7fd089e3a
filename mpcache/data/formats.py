"""Which files are images, and what to do when one cannot be read."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageFile

from mpcache.errors import MpcacheError
from mpcache.scoped_settings import attributes_set, shared_between_threads

MAX_PIXELS = 250_000_000

# Formats are named so that Pillow never reaches those that start another program, such as EPS.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
READABLE_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .avif .jp2"
# Pictures that we cannot read count as images too, so that they are reported rather than overlooked.
OTHER_PICTURE_SUFFIXES = ".heic .heif .jxl .dcm .svg .psd .exr"
RAW_SUFFIXES = (".dng", ".cr2", ".nef", ".arw")  # they would open as TIFF files, and give their thumbnails
IMAGE_SUFFIXES = frozenset([*READABLE_SUFFIXES.split(), *OTHER_PICTURE_SUFFIXES.split(), *RAW_SUFFIXES])


@shared_between_threads
@contextmanager
def pillow_settings() -> Iterator[None]:
    """Raise Pillow's limit to fit large phone photos. Refuse truncated files, whatever the caller set."""
    with (
        attributes_set(Image, MAX_IMAGE_PIXELS=MAX_PIXELS),
        attributes_set(ImageFile, LOAD_TRUNCATED_IMAGES=False),
        # We refuse these images ourselves, with the file's name.
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
    ):
        yield


class UnreadableImageError(MpcacheError):
    """A fault of one file, which can be skipped. Any other MpcacheError concerns the settings."""


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def starts_as_image(path: Path) -> bool:
    """Recognise an image by its first bytes, since downloaded files often have no suffix."""
    try:
        with pillow_settings(), path.open("rb") as file:
            is_tiff = not path.suffix and file.read(4) in TIFF_SIGNATURES  # GDAL's .ovr files are no images
            return is_tiff or Image.open(file, formats=PILLOW_FORMATS) is not None
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
