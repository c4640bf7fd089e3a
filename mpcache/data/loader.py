"""Turning image files into batches of pixels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image

from mpcache.data.formats import UnreadableImageError, pillow_settings
from mpcache.data.geometry import augment, fit
from mpcache.data.intensity import UsedRange, contrast_warnings
from mpcache.data.samples import SampleReader, WrongSettingsError
from mpcache.errors import some_of
from mpcache.specs import Preprocessing

Augment = Callable[[Image.Image, Preprocessing, int], np.ndarray]  # the last argument is a seed


class Request(NamedTuple):
    path: str
    content: bytes = b""  # if given, the file must still have this hash
    view: int = 0  # 0 is the plain image; others are augmented


@dataclass
class Flaws:
    """What was noticed about the images that were used."""

    ranges: list[UsedRange] = field(default_factory=list)  # of those over 8 bits that had no window
    cut_short: set[str] = field(default_factory=set)

    def add(self, other: "Flaws") -> None:
        self.ranges += other.ranges
        self.cut_short |= other.cut_short

    def warnings(self) -> list[str]:
        warnings = contrast_warnings(self.ranges)
        if self.cut_short:
            warnings.append(
                f"{len(self.cut_short):,} images lack their last bytes, so their lower edge may be grey: "
                f"{some_of(sorted(self.cut_short), 3)}."
            )
        return warnings


class Loaded(NamedTuple):
    pixels: np.ndarray  # uint8 [readable images, height, width, 3]
    failures: dict[int, str]  # position among the requests → reason
    flaws: Flaws


class Loader(NamedTuple):
    reader: SampleReader
    preprocessing: Preprocessing
    view_seed: int = 0
    augment: Augment = augment
    rule_is_fixed: bool = False  # True for a trained model: images that need other settings are skipped

    def load(self, requests: Sequence[Request]) -> Loaded:
        with pillow_settings():  # once for the batch, since it takes time
            return self._load(requests)

    def _load(self, requests: Sequence[Request]) -> Loaded:
        pixels = np.empty((len(requests), *self.preprocessing.shape), np.uint8)
        failures: dict[int, str] = {}
        flaws = Flaws()
        for position, request in enumerate(requests):
            try:
                decoded = self.reader.decode(request.path, self.preprocessing, request.content)
            except UnreadableImageError as error:
                failures[position] = str(error).rstrip(".")
                continue
            except WrongSettingsError as error:
                if not self.rule_is_fixed:
                    raise
                failures[position] = error.reason.rstrip(".")
                continue
            pixels[position - len(failures)] = self._view(decoded.image, request)
            if decoded.used_range and not self.preprocessing.window:
                flaws.ranges.append(decoded.used_range)
            if decoded.is_cut_short:
                flaws.cut_short.add(request.path)
        return Loaded(pixels[: len(requests) - len(failures)], failures, flaws)

    def _view(self, image: Image.Image, request: Request) -> np.ndarray:
        if request.view == 0:
            return fit(image, self.preprocessing)
        seed = xxhash.xxh3_64_intdigest(request.content + request.view.to_bytes(4), self.view_seed)
        return self.augment(image, self.preprocessing, seed)
