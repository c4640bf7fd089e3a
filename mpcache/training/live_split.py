"""Batches straight from the image files. Every draw of their augmentation follows from a seed."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from PIL import Image
from timm.data import Mixup, RandomResizedCropAndInterpolation, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from mpcache.config.training import CACHED, AugmentationConfig, TrainConfig
from mpcache.data.dataset import Item
from mpcache.data.images.loader import VIEW_ASPECT, Augment, Loader, Request, augment, mirror
from mpcache.data.images.workers import Decoders
from mpcache.errors import MpcacheError
from mpcache.features import Batch, Features, Labelled
from mpcache.heads.objectives import OBJECTIVES
from mpcache.runtime.devices import Hardware, backbone_batch_size, computing_in, training_precision, upload
from mpcache.specs import Preprocessing
from mpcache.training.data import TrainingData
from mpcache.training.scoring import Split

RANDAUGMENT = "rand-m9-mstd0.5-inc1"
TRANSLATION = 0.45  # of the side, at most


def image_augmenter(settings: AugmentationConfig) -> Augment:
    """Choose the function that augments one image. The usual one spares the decoders from importing timm."""
    if settings.crop == "paper" or settings.randaugment:
        return partial(_strong_view, settings)
    return partial(augment if settings.crop == "mild" else mirror, flip=settings.flip)


def _strong_view(
    settings: AugmentationConfig, image: Image.Image, spec: Preprocessing, seed: int
) -> np.ndarray:
    with _seeded([seed]):
        height, width, _ = spec.shape
        if settings.crop == "paper":
            ratio = [width / height * aspect for aspect in VIEW_ASPECT]
            crop = RandomResizedCropAndInterpolation(spec.crop, ratio=ratio, interpolation=spec.interpolation)
            image = crop(image)
            if settings.flip and random.random() < 0.5:
                image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        else:
            view = augment if settings.crop == "mild" else mirror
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
        settings = self.settings
        targets = batch.targets
        if not (settings.erasing or settings.mixes):
            return batch
        images = batch.inputs.permute(0, 3, 1, 2).float()
        with _seeded(seeds):
            if settings.erasing:  # it fills with standard normal noise
                mean = 255 * images.new_tensor(self.preprocessing.mean).view(3, 1, 1)
                std = 255 * images.new_tensor(self.preprocessing.std).view(3, 1, 1)
                erase = RandomErasing(settings.erasing, mode="pixel", device=images.device)
                images = erase((images - mean) / std) * std + mean
            if settings.mixes:  # with each image as a class of its own, the "labels" are the mixing weights
                mix = Mixup(settings.mixup, settings.cutmix, label_smoothing=0, num_classes=len(images))
                images, weights = mix(images, torch.arange(len(images), device=images.device))
                targets = weights @ self.dense(targets)
        return Batch(images.permute(0, 2, 3, 1), targets)


@contextmanager
def _seeded(seeds: Sequence[int]) -> Iterator[None]:
    """Seed Python's and NumPy's global generators, which timm draws from, and restore them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class LiveSplit(Split):
    """Gives a frozen backbone's Features or, if the backbone is tuned, the images themselves."""

    def __init__(
        self,
        data: TrainingData,
        items: list[Item],
        config: TrainConfig,
        hardware: Hardware,
        decoders: Decoders,
        images_in_a_pass: int,
    ) -> None:
        assert data.model
        dataset = data.dataset
        preprocessing = data.backbone.preprocessing
        device = hardware.device
        super().__init__(dataset, items, device, hardware.ranks)
        self.decoders = decoders
        self.loader = Loader(dataset.reader, preprocessing, augment=image_augmenter(config.augmentation))
        dense = OBJECTIVES[dataset.task](self.targets, len(dataset.classes), False).dense
        self.augmenter = BatchAugmenter(config.augmentation, preprocessing, dense)
        self.frozen = None if config.tune else data.model.to(device)
        # Only training uses this precision. Plain images pass through the frozen backbone in float32.
        self.precision = training_precision(config.precision, device, config.mode == CACHED)
        self.scoring_batch = min(backbone_batch_size(device), 4 * images_in_a_pass)

    def summaries(self, views: bool = False) -> Labelled:
        return Labelled(self._summaries, self.targets)

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        order = self._padded(random.permutation(len(self)), batch_size)
        batches = list(order.reshape(-1, batch_size)[:, self.ranks.rank :: self.ranks.count])
        # An image's view depends on this seed and its content, and so not on the ranks or the workers.
        seed = int(random.integers(2**63))
        for index, batch in enumerate(self._images(self.loader._replace(view_seed=seed), batches, view=1)):
            yield self._encoded(self.augmenter(batch, [seed, index, self.ranks.rank]), training=True)

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        for batch in self._images(self.loader, self.rank_batches(self.scoring_batch, whole), view=0):
            yield self._encoded(batch, training=False)

    @cached_property
    def _summaries(self) -> Tensor:
        return self._gather_summaries(batch.inputs for batch in self.in_order())

    def _images(self, loader: Loader, batches: Sequence[np.ndarray], view: int) -> Iterator[Batch]:
        requests = ([Request(self.items[i].path, self.items[i].content, view) for i in b] for b in batches)
        for positions, loaded in zip(batches, self.decoders.load_ahead(loader, requests), strict=True):
            if loaded.failures:
                position, reason = next(iter(loaded.failures.items()))
                raise MpcacheError(
                    f"{loader.reader.place(self.items[positions[position]].path)}: {reason}. "
                    "Put the image back as it was, and run the same command again to resume."
                )
            yield Batch(upload(loaded.pixels, self.device), self.targets[self._upload(positions)])

    @torch.no_grad()
    def _encoded(self, batch: Batch, training: bool) -> Batch:
        if self.frozen is None:
            return batch
        self.frozen.train(training)
        with computing_in(self.precision if training else "fp32", self.device):
            parts = [self.frozen(images) for images in batch.inputs.split(self.scoring_batch)]
        return Batch(Features(*map(torch.cat, zip(*parts, strict=True))).in_float32(), batch.targets)
