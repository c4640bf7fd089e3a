"""Deep values to 8 bits, by a rule that is the same for every image."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mpcache.errors import MpcacheError
from mpcache.progress import log

LITTLE_OF_THE_RANGE = 0.25  # 14-bit data in a 16-bit file, or less
FLOAT_OVERSHOOT = 0.05  # resampling leaves values a little outside 0 to 1


class UsedRange(NamedTuple):
    """Of deep images that were mapped without a window."""

    images: int
    narrow_images: int
    low: float  # of the narrow ones
    high: float


def to_eight_bits(
    values: np.ndarray, window: tuple[float, ...] | None
) -> tuple[np.ndarray, UsedRange | None]:
    """Without a window, integers span their type's range and floats 0 to 1. NaN becomes black."""
    if values.dtype == np.uint8:
        return values, None
    is_float = values.dtype.kind == "f"
    used = None
    if window is None:
        window = (0, 1) if is_float else (np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
        known = values[np.isfinite(values)] if is_float else values
        if known.size:
            least, most = float(known.min()), float(known.max())
            is_narrow = most - least <= LITTLE_OF_THE_RANGE * (window[1] - window[0])
            used = UsedRange(1, 1, least, most) if is_narrow else UsedRange(1, 0, np.inf, -np.inf)
            if is_float and (least < -FLOAT_OVERSHOOT or most > 1 + FLOAT_OVERSHOOT):
                raise MpcacheError(
                    f"its float values run from {least:g} to {most:g}, outside 0 to 1. "
                    "When extracting, give the values for black and white with --window LOW,HIGH."
                )
    low, high = window
    scaled = (values.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(scaled.clip(0, 255)).round().astype(np.uint8), used


def widest(ranges: Iterable[UsedRange | None]) -> UsedRange | None:
    known = [used for used in ranges if used]
    if not known:
        return None
    images, narrow_images, lows, highs = zip(*known, strict=True)
    return UsedRange(sum(images), sum(narrow_images), min(lows), max(highs))


def warn_if_narrow(used: UsedRange | None) -> None:
    if used and used.narrow_images >= used.images / 2:
        log.warning(
            "%d of %d 16-bit or float images use little of their type's range, so at 8 bits they have little "
            "contrast. For such images, extract with a window, such as --window %g,%g.",
            *(used.narrow_images, used.images, used.low, used.high),
        )
