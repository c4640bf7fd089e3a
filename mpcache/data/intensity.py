"""Converting 16-bit and float values to 8 bits, by a rule that is the same for every image."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpcache.errors import MpcacheError

LITTLE_OF_THE_RANGE = 0.3  # 14-bit data in a 16-bit file, or less
STRIP_PIXELS = 2**20
FLOAT_OVERSHOOT = 0.05  # resampling leaves values a little outside 0 to 1
SAMPLED_PIXELS = 2**14
PIXEL_TAIL, IMAGE_TAIL = 0.005, 0.02  # the fractions at each end that may be outliers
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
                    "its float values lie outside 0 to 1. When extracting, give the values for "
                    "black and white "
                    "with --window LOW,HIGH. mpcache normalises images itself, so give them without that."
                )
            shown = math.inf
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / SAMPLED_PIXELS))
    sample = values[::step, ::step].astype(np.float64).ravel()
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return None
    # The extremes themselves are often hot pixels, or a code for "no data" that covers much of the image.
    inner = sample[(sample > sample.min()) & (sample < sample.max())]
    low, high = np.quantile(inner if inner.size else sample, [PIXEL_TAIL, 1 - PIXEL_TAIL])
    return UsedRange(float(low), float(high), shown)


def window_for(ranges: Sequence[UsedRange]) -> tuple[float, float] | None:
    """Return one window for these images, or None if they have enough contrast without."""
    if not ranges:
        return None
    low = float(np.quantile([used.low for used in ranges], IMAGE_TAIL))
    high = float(np.quantile([used.high for used in ranges], 1 - IMAGE_TAIL))
    if not UsedRange(low, high, max(used.shown for used in ranges)).is_narrow:
        return None
    margin = WINDOW_MARGIN * (high - low) or 1.0
    digits = 2 - math.floor(math.log10(margin))
    black = low - margin if low < 0 else max(0.0, low - margin)
    return round(black, digits), round(high + margin, digits)


def contrast_warnings(ranges: Iterable[UsedRange]) -> list[str]:
    """Warn of dim images, for a cache or a model that was made without a window."""
    ranges = list(ranges)
    window = window_for(ranges)
    if window is None:
        return []
    return [
        f"{len(ranges):,} 16-bit or float images use little of their type's range, so at 8 bits "
        f"they have little "
        f"contrast. For such images, extract anew with --window {window[0]:g},{window[1]:g}."
    ]


def _lies_in_unit_range(values: np.ndarray) -> bool:
    for rows in strips(*values.shape[:2]):
        known = values[rows][np.isfinite(values[rows])]
        if ((known < -FLOAT_OVERSHOOT) | (known > 1 + FLOAT_OVERSHOOT)).any():
            return False
    return True


def _full_range(dtype: np.dtype) -> tuple[float, float]:
    return (0, 1) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
