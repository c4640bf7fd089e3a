"""Resizing and cropping to the backbone's input."""

import math
import random

import numpy as np
from PIL import Image

from mpcache.sizes import sides
from mpcache.specs import Preprocessing

MAX_ASPECT_RATIO = 64
VIEW_AREA = (0.5, 1.0)  # short trainings lose accuracy with stronger crops
VIEW_ASPECT = (3 / 4, 4 / 3)


def fit(image: Image.Image, spec: Preprocessing) -> np.ndarray:
    """Resize and centre-crop an image to the model's input, uint8 [height, width, 3]."""
    if spec.resize_mode == "shortest" and max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        # A long strip would grow to gigabytes, of which only the centre is kept.
        width, height = (min(side, MAX_ASPECT_RATIO * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    size, crop = _resized_size(image.size, spec), sides(spec.crop)[::-1]
    image = image.resize(size, Image.Resampling[spec.interpolation.upper()])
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
    wide, high = crop = sides(spec.crop)[::-1]
    largest = min(image.width, image.height * wide / high), min(image.height, image.width * high / wide)
    usual = largest if spec.resize_mode == "shortest" else image.size
    width = min(image.width, usual[0] * math.sqrt(area * aspect))
    height = min(image.height, usual[1] * math.sqrt(area / aspect))
    left, top = draw() * (image.width - width), draw() * (image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    resampling = Image.Resampling[spec.interpolation.upper()]
    if spec.resize_mode == "longest":  # letterboxed, as the plain image is
        view = Image.fromarray(
            fit(image.resize((math.ceil(width), math.ceil(height)), resampling, box), spec)
        )
    else:
        view = image.resize(crop, resampling, box)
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
