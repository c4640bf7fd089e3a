"""Augmentation for live training. Every draw follows from a seed, so that a resumed run repeats it."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from timm.data import Mixup, RandomResizedCropAndInterpolation, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from mpcache.config.training import AugmentationConfig
from mpcache.data import geometry
from mpcache.data.loader import Augment
from mpcache.features import Batch
from mpcache.specs import Preprocessing

RANDAUGMENT = "rand-m9-mstd0.5-inc1"
TRANSLATION = 0.45  # of the side, at most


def image_augmenter(settings: AugmentationConfig) -> Augment:
    """Choose the function that augments one image. The usual one spares the decoders from importing timm."""
    if settings.crop == "paper" or settings.randaugment:
        return partial(_strong_view, settings)
    return partial(geometry.augment if settings.crop == "mild" else geometry.mirror, flip=settings.flip)


def _strong_view(
    settings: AugmentationConfig, image: Image.Image, spec: Preprocessing, seed: int
) -> np.ndarray:
    with _seeded([seed]):
        height, width, _ = spec.shape
        if settings.crop == "paper":
            shapes = [width / height * aspect for aspect in geometry.VIEW_ASPECT]
            image = RandomResizedCropAndInterpolation(
                spec.crop, ratio=shapes, interpolation=spec.interpolation
            )(image)
            if settings.flip and random.random() < 0.5:
                image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        else:
            view = geometry.augment if settings.crop == "mild" else geometry.mirror
            image = Image.fromarray(view(image, spec, seed, settings.flip))
        if settings.randaugment:
            limits = {"translate_const": int(TRANSLATION * min(height, width)), "img_mean": spec.mean_colour}
            image = rand_augment_transform(RANDAUGMENT, limits)(image)
    return np.asarray(image)


@dataclass(frozen=True)
class BatchAugmenter:
    """Applies random erasing, mixup and CutMix to a batch. Pixels become floats, still from 0 to 255."""

    settings: AugmentationConfig
    preprocessing: Preprocessing
    dense: Callable[[Tensor], Tensor]

    def __call__(self, batch: Batch, seeds: Sequence[int]) -> Batch:
        settings, targets = self.settings, batch.targets
        if not (settings.erasing or settings.mixes):
            return batch
        images = batch.inputs.permute(0, 3, 1, 2).float()
        with _seeded(seeds):
            if settings.erasing:  # it fills with standard normal noise
                spec = self.preprocessing
                mean, std = (
                    255 * images.new_tensor(values).view(3, 1, 1) for values in (spec.mean, spec.std)
                )
                erase = RandomErasing(settings.erasing, mode="pixel", device=images.device)
                images = erase((images - mean) / std) * std + mean
            if settings.mixes:  # with each image as a class of its own, the "labels" are the mixing shares
                mix = Mixup(settings.mixup, settings.cutmix, label_smoothing=0, num_classes=len(images))
                images, shares = mix(images, torch.arange(len(images), device=images.device))
                targets = shares @ self.dense(targets)
        return Batch(images.permute(0, 2, 3, 1), targets)


@contextmanager
def _seeded(seeds: Sequence[int]) -> Iterator[None]:
    """Seed Python's and NumPy's global generators, which timm draws from, and restore them afterwards."""
    before = random.getstate(), np.random.get_state()
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
