"""Turning image files into batches of pixels."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from PIL import Image

from mpcache.data.formats import UnreadableImageError, pillow_settings
from mpcache.data.images.resizing import resize
from mpcache.data.images.rgb import UsedRange, window_for
from mpcache.data.images.samples import SampleReader, WrongSettingsError
from mpcache.errors import shortlist
from mpcache.specs import Preprocessing, sides

MAX_ASPECT_RATIO = 64
VIEW_AREA = (0.5, 1.0)  # short trainings lose accuracy with stronger crops
VIEW_ASPECT = (3 / 4, 4 / 3)
Augment = Callable[[Image.Image, Preprocessing, int], np.ndarray]  # the last argument is a seed


def fit(image: Image.Image, spec: Preprocessing) -> np.ndarray:
    """Resize and centre-crop an image to the model's input, uint8 [height, width, 3]."""
    if spec.resize_mode == "shortest" and max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        # A long strip would grow to gigabytes, of which only the centre is kept.
        width, height = (min(side, MAX_ASPECT_RATIO * min(image.size)) for side in image.size)
        left = (image.width - width) // 2
        top = (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    size = _resized_size(image.size, spec)
    crop = sides(spec.crop)[::-1]
    image = resize(image, size, spec)
    rounded = round if spec.crop_offset == "round" else math.floor
    spare = [side - kept for side, kept in zip(size, crop, strict=True)]
    left, top = (rounded(pixels / 2) if pixels >= 0 else -(-pixels // 2) for pixels in spare)
    if min(spare) >= 0:
        return np.asarray(image.crop((left, top, left + crop[0], top + crop[1])))
    canvas = Image.new("RGB", crop, spec.mean_colour)
    canvas.paste(image, (-left, -top))
    return np.asarray(canvas)


def augment(image: Image.Image, spec: Preprocessing, seed: int, flip: bool = False) -> np.ndarray:
    """A mild random crop, perhaps mirrored, that depends on the seed alone."""
    draw = random.Random(seed).random  # the one method whose sequence Python promises to keep
    area = VIEW_AREA[0] + draw() * (VIEW_AREA[1] - VIEW_AREA[0])
    aspect = VIEW_ASPECT[0] * (VIEW_ASPECT[1] / VIEW_ASPECT[0]) ** draw()
    high, wide = sides(spec.crop)
    largest = min(image.width, image.height * wide / high), min(image.height, image.width * high / wide)
    usual = largest if spec.resize_mode == "shortest" else image.size
    width = min(image.width, usual[0] * math.sqrt(area * aspect))
    height = min(image.height, usual[1] * math.sqrt(area / aspect))
    left = draw() * (image.width - width)
    top = draw() * (image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    if spec.resize_mode == "longest":  # letterboxed, as the plain image is
        cropped = resize(image, (math.ceil(width), math.ceil(height)), spec, box)
        view = Image.fromarray(fit(cropped, spec))
    else:
        view = resize(image, (wide, high), spec, box)
    return np.asarray(view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip and draw() < 0.5 else view)


def mirror(image: Image.Image, spec: Preprocessing, seed: int, flip: bool) -> np.ndarray:
    """The usual crop, perhaps mirrored."""
    pixels = fit(image, spec)
    return pixels[:, ::-1] if flip and random.Random(seed).random() < 0.5 else pixels


def _resized_size(size: tuple[int, int], spec: Preprocessing) -> tuple[int, int]:
    """`shortest` scales an image until it covers the `resize` box, and `longest` until it fits inside."""
    box = sides(spec.resize)[::-1]
    if spec.resize_mode == "squash":
        return box
    tighter = int(box[1] * size[0] > box[0] * size[1])  # the axis that has further to grow
    if spec.resize_mode == "longest":
        width, height = (max(1, round(side * box[1 - tighter] / size[1 - tighter])) for side in size)
    else:
        width, height = (side * box[tighter] // size[tighter] for side in size)
    return width, height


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
        warnings = []
        if window := window_for(self.ranges):
            warnings.append(
                f"{len(self.ranges):,} 16-bit or float images use little of their type's range, "
                "so at 8 bits they have little contrast. "
                f"For such images, extract anew with --window {window[0]:g},{window[1]:g}."
            )
        if self.cut_short:
            warnings.append(
                f"{len(self.cut_short):,} images lack their last bytes, so their lower edge may be grey: "
                f"{shortlist(sorted(self.cut_short), 3)}."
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
    window_is_fixed: bool = False  # True for a trained model: images that need other settings are skipped

    def load(self, requests: Sequence[Request]) -> Loaded:
        pixels = np.empty((len(requests), *self.preprocessing.shape), np.uint8)
        failures: dict[int, str] = {}
        flaws = Flaws()
        with pillow_settings():  # once for the batch, since it takes time
            for position, request in enumerate(requests):
                try:
                    decoded = self.reader.decode(request.path, self.preprocessing, request.content)
                except UnreadableImageError as error:
                    failures[position] = str(error).rstrip(".")
                    continue
                except WrongSettingsError as error:
                    if not self.window_is_fixed:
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
