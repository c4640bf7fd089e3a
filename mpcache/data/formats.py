"""Which files are images, and what to do when one cannot be read."""

from pathlib import Path

from PIL import Image

from mpcache.errors import MpcacheError

MAX_PIXELS = 250_000_000

# Formats are named so that Pillow never reaches those that start another program, such as EPS.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
READABLE_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .avif .jp2"
# Pictures that we cannot read count as images too, so that they are reported rather than overlooked.
OTHER_PICTURE_SUFFIXES = ".heic .heif .jxl .dcm .svg .psd .dng .cr2 .nef .arw .exr"
IMAGE_SUFFIXES = frozenset(f"{READABLE_SUFFIXES} {OTHER_PICTURE_SUFFIXES}".split())

# Pillow's own limit is lower than the largest phone photos.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class UnreadableImageError(MpcacheError):
    """A fault of one file, which can be skipped. Any other MpcacheError concerns the settings."""


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_image(folder: Path, name: str) -> bool:
    """By the suffix, or else by the first bytes: downloaded files often have no suffix."""
    if has_image_suffix(name):
        return True
    try:
        with Image.open(folder / name, formats=PILLOW_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
