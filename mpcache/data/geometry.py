"""Resizing and cropping to the backbone's input."""

import math
import random

import numpy as np
from PIL import Image

from mpcache.specs import Preprocessing

MAX_ASPECT_RATIO = 64
VIEW_AREA = (0.5, 1.0)  # short trainings lose accuracy with stronger crops
VIEW_ASPECT = (3 / 4, 4 / 3)


def fit(image: Image.Image, spec: Preprocessing) -> np.ndarray:
    """Resize and centre-crop an image to the model's input, uint8 [crop, crop, 3]."""
    if spec.resize_mode == "shortest" and max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        # A long strip would grow to gigabytes, of which only the centre is kept.
        width, height = (min(side, MAX_ASPECT_RATIO * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    size = _resized_size(image, spec)
    image = image.resize(size, Image.Resampling[spec.interpolation.upper()])
    rounded = round if spec.crop_offset == "round" else math.floor
    left, top = (
        rounded((side - spec.crop) / 2) if side >= spec.crop else -((spec.crop - side) // 2) for side in size
    )
    if min(size) >= spec.crop:
        return np.asarray(image.crop((left, top, left + spec.crop, top + spec.crop)))
    canvas = Image.new("RGB", (spec.crop, spec.crop), spec.mean_colour)
    canvas.paste(image, (-left, -top))
    return np.asarray(canvas)


def augment(image: Image.Image, spec: Preprocessing, seed: int, flip: bool = True) -> np.ndarray:
    """A mild random crop, perhaps mirrored, that depends on the seed alone."""
    draw = random.Random(seed).random  # the one method whose sequence Python promises to keep
    area = VIEW_AREA[0] + draw() * (VIEW_AREA[1] - VIEW_AREA[0])
    aspect = VIEW_ASPECT[0] * (VIEW_ASPECT[1] / VIEW_ASPECT[0]) ** draw()
    usual = (min(image.size),) * 2 if spec.resize_mode == "shortest" else image.size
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
        view = image.resize((spec.crop, spec.crop), resampling, box)
    return np.asarray(view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip and draw() < 0.5 else view)


def mirror(image: Image.Image, spec: Preprocessing, seed: int, flip: bool = True) -> np.ndarray:
    """The usual crop, perhaps mirrored."""
    pixels = fit(image, spec)
    return pixels[:, ::-1] if flip and random.Random(seed).random() < 0.5 else pixels


def _resized_size(image: Image.Image, spec: Preprocessing) -> tuple[int, int]:
    if spec.resize_mode == "squash":
        return spec.resize, spec.resize
    if spec.resize_mode == "longest":
        width, height = (max(1, round(side * spec.resize / max(image.size))) for side in image.size)
    else:
        width, height = (side * spec.resize // min(image.size) for side in image.size)
    return width, height
