"""Batches straight from the image files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from mpcache.data.dataset import Item
from mpcache.data.loader import Decoders, Loader, Request
from mpcache.devices import computing_in, upload
from mpcache.errors import MpcacheError
from mpcache.features import Batch, Features
from mpcache.heads.head import Labelled
from mpcache.progress import progress
from mpcache.ranks import Ranks
from mpcache.training.augmentation import BatchAugmenter


@dataclass(kw_only=True)
class LiveSplit:
    """Gives a frozen backbone's Features if it has one, or else images, for a model that tunes its own."""

    items: list[Item]
    targets: Tensor
    loader: Loader
    decoders: Decoders
    augmenter: BatchAugmenter
    frozen: nn.Module | None
    precision: str  # of the frozen backbone in training; plain images pass through it in float32
    scoring_batch: int
    device: torch.device
    ranks: Ranks
    is_live: bool = True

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
                    f"{loader.root / self.items[positions[position]].path}: {reason}. "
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
