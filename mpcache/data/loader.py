"""Turning image files into batches of pixels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image

from mpcache.data.dataset import Dataset
from mpcache.data.formats import UnreadableImageError, pillow_settings
from mpcache.data.geometry import augment, fit
from mpcache.data.intensity import UsedRange, widest
from mpcache.data.samples import SampleReader, WrongSettingsError
from mpcache.specs import Preprocessing

SAMPLES = 8

Augment = Callable[[Image.Image, Preprocessing, int], np.ndarray]  # the last argument is a seed


class Request(NamedTuple):
    path: str
    content: bytes = b""  # if given, the file must still have this hash
    view: int = 0  # 0 is the plain image; others are augmented


class Loaded(NamedTuple):
    pixels: np.ndarray  # uint8 [readable images, height, width, 3]
    failures: dict[int, str]  # position among the requests → reason
    used_range: UsedRange | None
    flaws: dict[str, str]  # path → what is wrong with an image that was used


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
        ranges, flaws = [], {}
        for position, request in enumerate(requests):
            try:
                image, used_range, flaw = self.reader.decode(
                    request.path, self.preprocessing, request.content
                )
                pixels[position - len(failures)] = self._view(image, request)
                ranges.append(used_range)
                if flaw:
                    flaws[request.path] = flaw
            except UnreadableImageError as error:
                failures[position] = str(error).rstrip(".")
            except WrongSettingsError as error:
                if not self.rule_is_fixed:
                    raise
                failures[position] = error.reason.rstrip(".")
        return Loaded(pixels[: len(requests) - len(failures)], failures, widest(ranges), flaws)

    def _view(self, image: Image.Image, request: Request) -> np.ndarray:
        if request.view == 0:
            return fit(image, self.preprocessing)
        seed = xxhash.xxh3_64_intdigest(request.content + request.view.to_bytes(4), self.view_seed)
        return self.augment(image, self.preprocessing, seed)


def sample_images(dataset: Dataset, preprocessing: Preprocessing) -> np.ndarray:
    """Load a few sample images. Taking the lowest hashes mixes the classes and survives renaming."""
    ranked = sorted({item.content: item.path for item in dataset.items}.items())[: 4 * SAMPLES]
    loader = Loader(dataset.reader, preprocessing)
    pixels = loader.load([]).pixels
    for content, path in ranked:
        if len(pixels) < SAMPLES:
            pixels = np.concatenate([pixels, loader.load([Request(path, content)]).pixels])
    return pixels
