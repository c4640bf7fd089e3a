"""Which files are images, and what to do when one cannot be read."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageFile, PngImagePlugin

from mpcache.errors import MpcacheError
from mpcache.runtime.host import attributes_set, shared_between_threads

MAX_PIXELS = 250_000_000
MAX_VALUES = 4 * MAX_PIXELS  # over all bands of a TIFF
MAX_PNG_TEXT_BYTES = 256 * 2**20  # editors leave their history there
DICOM_PREAMBLE = 128
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")

# Formats are named so that Pillow never reaches those that start another program, such as EPS.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
READABLE_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .avif .jp2 "
    ".heic .heif .hif .dcm .dicom"
)
# Pictures that we cannot read count as images too, so that they are reported rather than overlooked.
OTHER_PICTURE_SUFFIXES = ".jxl .svg .psd .exr .hdr .tga .pcx .dds .jxr .xcf .fits .cr3 .raf .czi .nd2"
RAW_SUFFIXES = (".dng", ".cr2", ".nef", ".arw", ".orf", ".rw2", ".pef")  # as TIFF files, they give thumbnails
IMAGE_SUFFIXES = frozenset([*READABLE_SUFFIXES.split(), *OTHER_PICTURE_SUFFIXES.split(), *RAW_SUFFIXES])


@shared_between_threads
@contextmanager
def pillow_settings() -> Iterator[None]:
    """Raise Pillow's limits to fit real files. Notice truncated ones, whatever the caller set."""
    with (
        attributes_set(Image, MAX_IMAGE_PIXELS=MAX_PIXELS),
        attributes_set(ImageFile, LOAD_TRUNCATED_IMAGES=False),
        attributes_set(PngImagePlugin, MAX_TEXT_CHUNK=MAX_PNG_TEXT_BYTES, MAX_TEXT_MEMORY=MAX_PNG_TEXT_BYTES),
        warnings.catch_warnings(),
    ):
        # They name no file. We refuse large images ourselves, and odd tags do no harm.
        warnings.filterwarnings("ignore", module=r"PIL\.|pydicom\.")
        yield


class UnreadableImageError(MpcacheError):
    """A fault of one file, which can be skipped. Any other MpcacheError concerns the settings."""


def too_large() -> UnreadableImageError:
    return UnreadableImageError(f"too large: the limit is {MAX_PIXELS:,} pixels")


def require_pixels_within_limit(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise too_large()


def is_dicom(data: bytes) -> bool:
    return data.startswith(b"DICM", DICOM_PREAMBLE)


def is_heic(data: bytes) -> bool:
    """The first box lists a file's brands. AVIF has the same box, with other brands."""
    return data.startswith(b"ftyp", 4) and any(data[at : at + 4] in HEIC_BRANDS for at in range(8, 40, 4))


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def starts_as_image(path: Path) -> bool:
    """Recognise an image by its first bytes, since downloaded files often have no suffix."""
    try:
        with pillow_settings(), path.open("rb") as file:
            start = file.read(DICOM_PREAMBLE + 4)
            is_tiff = not path.suffix and start.startswith(TIFF_SIGNATURES)  # GDAL's .ovr files are no images
            is_scan = is_dicom(start) and path.name != "DICOMDIR"
            if is_tiff or is_scan or is_heic(start):
                return True
            return Image.open(file, formats=PILLOW_FORMATS) is not None
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
