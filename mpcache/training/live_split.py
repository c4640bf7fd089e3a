"""Batches straight from the image files."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mpcache.config.training import TrainConfig
from mpcache.data.dataset import Item
from mpcache.data.loader import Loader, Request
from mpcache.data.workers import Decoders
from mpcache.devices import Hardware, backbone_batch_size, computing_in, training_precision, upload
from mpcache.errors import MpcacheError
from mpcache.features import Batch, Features
from mpcache.heads.head import Labelled
from mpcache.heads.objectives import OBJECTIVES
from mpcache.progress import progress
from mpcache.training.augmentation import BatchAugmenter, image_augmenter
from mpcache.training.data import TrainingData


class LiveSplit:
    """Gives a frozen backbone's Features or, if the backbone is tuned, the images themselves."""

    noun = "images"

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
        dataset, preprocessing, device = data.dataset, data.backbone.preprocessing, hardware.device
        self.items, self.device, self.ranks, self.decoders = items, device, hardware.ranks, decoders
        self.targets = torch.from_numpy(dataset.targets(items)).to(device)
        self.loader = Loader(dataset.reader, preprocessing, augment=image_augmenter(config.augmentation))
        dense = OBJECTIVES[dataset.task](self.targets, len(dataset.classes), False).dense
        self.augmenter = BatchAugmenter(config.augmentation, preprocessing, dense)
        self.frozen = None if config.tune else data.model.to(device)
        # Only training uses this precision. Plain images pass through the frozen backbone in float32.
        self.precision = training_precision(config.precision, device, config.mode)
        self.scoring_batch = min(backbone_batch_size(device), 4 * images_in_a_pass)

    def __len__(self) -> int:
        return len(self.items)

    def summaries(self, views: bool = False) -> Labelled:
        return Labelled(self._summaries, self.targets)

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        order = np.resize(random.permutation(len(self)), -(-len(self) // batch_size) * batch_size)
        own = list(order.reshape(-1, batch_size)[:, self.ranks.rank :: self.ranks.count])
        # An image's view depends on this seed and its content, and so not on the ranks or the workers.
        seed = int(random.integers(2**63))
        for index, batch in enumerate(self._images(self.loader._replace(view_seed=seed), own, view=1)):
            yield self._encoded(self.augmenter(batch, [seed, index, self.ranks.rank]), training=True)

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        own, size = self.ranks.share(len(self), whole), self.scoring_batch
        batches = [own[start : start + size] for start in range(0, len(own), size)]
        for batch in self._images(self.loader, batches, view=0):
            yield self._encoded(batch, training=False)

    @cached_property
    def _summaries(self) -> Tensor:
        own = []
        with progress("Encoding", len(self.ranks.share(len(self)))) as advance:
            for batch in self.in_order():
                own.append(batch.inputs.summary.cpu().numpy().copy())  # a view would keep all the tokens
                advance(len(batch.targets))
        return torch.from_numpy(self.ranks.joined(own)).to(self.device)

    def _images(self, loader: Loader, batches: Sequence[np.ndarray], view: int) -> Iterator[Batch]:
        requests = ([Request(self.items[i].path, self.items[i].content, view) for i in b] for b in batches)
        for positions, loaded in zip(batches, self.decoders.load_ahead(loader, requests), strict=True):
            for position, reason in loaded.failures.items():
                raise MpcacheError(
                    f"{loader.reader.place(self.items[positions[position]].path)}: {reason}. "
                    "Put the image back as it was, and run the same command again to resume."
                )
            targets = self.targets[upload(np.ascontiguousarray(positions), self.device)]
            yield Batch(upload(loaded.pixels, self.device), targets)

    @torch.no_grad()
    def _encoded(self, batch: Batch, training: bool) -> Batch:
        if self.frozen is None:
            return batch
        self.frozen.train(training)
        with computing_in(self.precision if training else "fp32", self.device):
            parts = [self.frozen(images) for images in batch.inputs.split(self.scoring_batch)]
        return Batch(Features(*map(torch.cat, zip(*parts, strict=True))).in_float32(), batch.targets)
