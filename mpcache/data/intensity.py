"""Converting 16-bit and float values to 8 bits, by a rule that is the same for every image."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mpcache.errors import MpcacheError

LITTLE_OF_THE_RANGE = 0.25  # 14-bit data in a 16-bit file, or less
STRIP_PIXELS = 2**20
FLOAT_OVERSHOOT = 0.05  # resampling leaves values a little outside 0 to 1


class UsedRange(NamedTuple):
    """Counts the 16-bit or float images read without a window, and those that use little of their range."""

    images: int
    narrow_images: int
    low: float  # of the narrow ones
    high: float


def strips(height: int, width: int) -> Iterator[slice]:
    """Yield strips of rows. Converting a large image strip by strip avoids several full copies."""
    step = max(1, STRIP_PIXELS // width)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def to_eight_bits(values: np.ndarray, window: tuple[float, ...] | None) -> np.ndarray:
    """Scale `window` to 0-255. The default is an integer type's range, or 0 to 1. NaN becomes black."""
    if values.dtype == np.uint8:
        return values
    low, high = window or _full_range(values.dtype)
    scaled = (values.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(scaled.clip(0, 255)).round().astype(np.uint8)


def used_range(values: np.ndarray) -> UsedRange | None:
    """How much of its type's range an image spans. Floats that need a window are refused."""
    if values.dtype == np.uint8:
        return None
    least, most = np.inf, -np.inf
    for rows in strips(*values.shape[:2]):
        known = values[rows][np.isfinite(values[rows])] if values.dtype.kind == "f" else values[rows]
        if known.size:
            least, most = min(least, float(known.min())), max(most, float(known.max()))
    if least > most:
        return None
    if values.dtype.kind == "f" and (least < -FLOAT_OVERSHOOT or most > 1 + FLOAT_OVERSHOOT):
        raise MpcacheError(
            f"its float values run from {least:g} to {most:g}, outside 0 to 1. "
            "When extracting, give the values for black and white with --window LOW,HIGH. "
            "mpcache normalises images itself, so give them without that."
        )
    low, high = _full_range(values.dtype)
    is_narrow = most - least <= LITTLE_OF_THE_RANGE * (high - low)
    return UsedRange(1, 1, least, most) if is_narrow else UsedRange(1, 0, np.inf, -np.inf)


def _full_range(dtype: np.dtype) -> tuple[float, float]:
    return (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def widest(ranges: Iterable[UsedRange | None]) -> UsedRange | None:
    known = [used for used in ranges if used]
    if not known:
        return None
    images, narrow_images, lows, highs = zip(*known, strict=True)
    return UsedRange(sum(images), sum(narrow_images), min(lows), max(highs))
