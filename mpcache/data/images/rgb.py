"""Turning decoded pixels into the upright 8-bit sRGB picture that a viewer shows."""

import io
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from mpcache.data.formats import UnreadableImageError
from mpcache.errors import MpcacheError
from mpcache.specs import Decoding

STRIP_PIXELS = 2**20
NEARLY_WHITE = 240
PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
LITTLE_OF_THE_RANGE = 0.3  # 14-bit data in a 16-bit file, or less
FLOAT_OVERSHOOT = 0.05  # resampling leaves values a little outside 0 to 1
SAMPLED_PIXELS = 2**14
PIXEL_TAIL = 0.005  # the fraction at each end of an image's values that may be outliers
IMAGE_TAIL = 0.02  # and of a dataset's images
FURTHER_CODES = 2  # for "no data", beside an image's extremes
FEWEST_LEVELS = 16
FAR_OFF = 3  # in spans of the median image
ODD_FRACTION = 0.1  # if more images than this lie far off, they are part of the data
WINDOW_MARGIN = 0.1  # keeps small bright or dark details apart from the rest


class UsedRange(NamedTuple):
    """The values of a 16-bit or float image, without its outliers."""

    low: float
    high: float
    shown: float  # the width of the range that becomes black to white, if there is no window

    @property
    def is_narrow(self) -> bool:
        return self.high - self.low <= LITTLE_OF_THE_RANGE * self.shown


def strips(height: int, width: int) -> Iterator[slice]:
    """Yield strips of rows. Converting a large image strip by strip avoids several full copies."""
    step = max(1, STRIP_PIXELS // width)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def to_eight_bits(values: np.ndarray, window: tuple[float, ...] | None) -> np.ndarray:
    """Scale `window` to 0-255. The default is an integer type's range, or 0 to 1. NaN becomes black."""
    if values.dtype == np.uint8:
        return values
    low, high = window or _full_range(values.dtype)
    with np.errstate(over="ignore"):  # the lowest float32 is a usual code for "no data"
        scaled = (values.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(scaled.clip(0, 255)).round().astype(np.uint8)


def used_range(values: np.ndarray, has_window: bool, shown: float | None = None) -> UsedRange | None:
    """Measure an image of over 8 bits. Floats that need a window are refused, unless there is one."""
    if values.dtype == np.uint8:
        return None
    if shown is None:
        low, high = _full_range(values.dtype)
        shown = high - low
        if values.dtype.kind == "f" and not _lies_in_unit_range(values):
            if not has_window:
                raise MpcacheError(
                    "its float values lie outside 0 to 1. "
                    "When extracting, give the values for black and white with --window LOW,HIGH. "
                    "mpcache normalises images itself, so give them without that."
                )
            shown = math.inf
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / SAMPLED_PIXELS))
    sample = values[::step, ::step].astype(np.float64).ravel()
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return None
    # The extremes themselves are often hot pixels, or a code for "no data" that covers much of the image.
    inner = sample[(sample > sample.min()) & (sample < sample.max())]
    for _ in range(FURTHER_CODES):
        inner = _without_detached_extremes(inner)
    low, high = np.quantile(inner if inner.size else sample, [PIXEL_TAIL, 1 - PIXEL_TAIL])
    return UsedRange(float(low), float(high), shown)


def _without_detached_extremes(values: np.ndarray) -> np.ndarray:
    """Drop the lowest and the highest value, if it lies further from the others than they span."""
    levels = np.unique(values)
    if len(levels) < FEWEST_LEVELS:
        return values
    low = levels[1]
    high = levels[-2]
    return values[(values >= low - (high - low)) & (values <= high + (high - low))]


def _typical(ranges: Sequence[UsedRange]) -> Sequence[UsedRange]:
    """Leave out constant images, and a few whose values lie far from those of all the others."""
    varied = [used for used in ranges if used.high > used.low] or ranges
    low = np.median([used.low for used in varied])
    high = np.median([used.high for used in varied])
    reach = FAR_OFF * (high - low)
    near = [used for used in varied if low - reach <= used.low and used.high <= high + reach]
    are_few = len(varied) - len(near) <= max(1, ODD_FRACTION * len(varied))
    return near if near and are_few else varied


def window_for(ranges: Sequence[UsedRange]) -> tuple[float, float] | None:
    """Return one window for these images, or None if they have enough contrast without."""
    if not ranges:
        return None
    typical = _typical(ranges)
    low = float(np.quantile([used.low for used in typical], IMAGE_TAIL))
    high = float(np.quantile([used.high for used in typical], 1 - IMAGE_TAIL))
    if not UsedRange(low, high, max(used.shown for used in ranges)).is_narrow:
        return None
    margin = WINDOW_MARGIN * (high - low) or 1.0
    digits = 2 - math.floor(math.log10(margin))
    black = low - margin if low < 0 else max(0.0, low - margin)
    return round(black, digits), round(high + margin, digits)


def _lies_in_unit_range(values: np.ndarray) -> bool:
    for rows in strips(*values.shape[:2]):
        known = values[rows][np.isfinite(values[rows])]
        if ((known < -FLOAT_OVERSHOOT) | (known > 1 + FLOAT_OVERSHOOT)).any():
            return False
    return True


def _full_range(dtype: np.dtype) -> tuple[float, float]:
    return (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


class Decoded(NamedTuple):
    image: Image.Image
    used_range: UsedRange | None = None  # for an image of over 8 bits
    is_cut_short: bool = False


def from_image(image: Image.Image, decoding: Decoding) -> Decoded:
    image.load()  # Pillow turns a TIFF upright as it loads it
    orientation = read_orientation(image)
    profile = image.info.get("icc_profile")
    if decoding.bands:  # the fourth band may be infrared
        values = np.asarray(image if image.mode == "RGBA" else _on_white(image))
        return from_values(values, False, orientation, decoding)
    flat = _in_srgb(image if image.mode == "CMYK" else _on_white(image), profile, decoding)
    if image.has_transparency_data and _darkest(flat) >= NEARLY_WHITE and _has_clear_pixels(image):
        raise _blank()
    return Decoded(_upright(flat, orientation))


def from_values(
    values: np.ndarray, has_alpha: bool, orientation: int, decoding: Decoding, profile: bytes | None = None
) -> Decoded:
    """Convert an array [height, width, bands] to upright 8-bit RGB. Alpha, if any, is the last band."""
    if decoding.bands:
        require_bands(values.shape[2], decoding)
        colour = values[:, :, [band - 1 for band in decoding.bands]]
        has_alpha = False
    else:
        colour = values[:, :, :-1] if has_alpha else values
    used = used_range(colour, has_window=bool(decoding.window))
    height, width = values.shape[:2]
    image = Image.new("RGB", (width, height))
    for rows in strips(height, width):
        pixels = to_eight_bits(colour[rows], decoding.window)
        strip = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
        if has_alpha:
            strip.putalpha(Image.fromarray(to_eight_bits(values[rows, :, -1], None)))
        image.paste(_on_white(strip), (0, rows.start))
    image = _in_srgb(image, None if decoding.bands or decoding.window else profile, decoding)
    if has_alpha and _darkest(image) >= NEARLY_WHITE and not values[:, :, -1].all():
        raise _blank()
    return Decoded(_upright(image, orientation), used)


def _blank() -> UnreadableImageError:
    return UnreadableImageError(
        "blank, since it is transparent with nothing but white on it. "
        "Save it on a dark background or, if all images are RGBA, read their alpha with --bands 4"
    )


def read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show an image whose EXIF data is broken, however it is broken
        return 1


def require_bands(count: int, decoding: Decoding) -> None:
    if decoding.bands is None:
        raise MpcacheError(
            f"it has {count} bands or pages. Choose one or three when extracting, such as --bands 1,2,3."
        )
    if max(decoding.bands) > count:
        raise MpcacheError(f"--bands asks for band {max(decoding.bands)}, but it has only {count}.")


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    bare = image._new(image.im)  # the same pixels, without the file's other tags, which Pillow would rewrite
    bare.info.clear()
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _on_white(image: Image.Image) -> Image.Image:
    """Flatten onto white. Dropping alpha would turn a black drawing on a clear background all black."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    flat = Image.new("RGB", image.size)
    for rows in strips(image.height, image.width):
        strip = image.crop((0, rows.start, image.width, rows.stop)).convert("RGBA")
        flat.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), (0, rows.start))
    return flat


def _has_clear_pixels(image: Image.Image) -> bool:
    return _darkest((image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")) < 255


def _darkest(image: Image.Image) -> int:
    return int(np.min(image.getextrema()))


def _in_srgb(image: Image.Image, profile: bytes | None, decoding: Decoding) -> Image.Image:
    """Convert an RGB or CMYK image by its profile. One that is damaged or does not suit it is ignored."""
    found = _transform(profile) if decoding.colour_profiles and isinstance(profile, bytes) else None
    if found and (found[0] == "CMYK") == (image.mode == "CMYK"):
        return found[1].apply(image.convert(found[0]))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes) -> tuple[str, ImageCms.ImageCmsTransform] | None:
    """Return the mode that the profile describes, and its conversion."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES[source.profile.xcolor_space]
        if (source.profile.profile_description or "").startswith("sRGB"):
            return None
        return mode, ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, KeyError, OSError, ValueError):
        return None
