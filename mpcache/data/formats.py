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
OTHER_PICTURE_SUFFIXES = ".heic .heif .jxl .dcm .svg .psd .exr"
RAW_SUFFIXES = (".dng", ".cr2", ".nef", ".arw")  # they would open as TIFF files, and give their thumbnails
IMAGE_SUFFIXES = frozenset([*READABLE_SUFFIXES.split(), *OTHER_PICTURE_SUFFIXES.split(), *RAW_SUFFIXES])

# Pillow's own limit is lower than the largest phone photos.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class UnreadableImageError(MpcacheError):
    """A fault of one file, which can be skipped. Any other MpcacheError concerns the settings."""


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def starts_as_image(path: Path) -> bool:
    """Downloaded files often have no suffix."""
    try:
        with path.open("rb") as file:
            is_tiff = not path.suffix and file.read(4) in TIFF_SIGNATURES  # GDAL's .ovr files are no images
            return is_tiff or Image.open(file, formats=PILLOW_FORMATS) is not None
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
