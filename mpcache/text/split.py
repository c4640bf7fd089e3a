"""Batches of texts for training. Texts of similar length go together, so that little is padding."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from mpcache.devices import Hardware, computing_in, upload
from mpcache.features import Batch, Features
from mpcache.heads.head import Labelled
from mpcache.progress import progress
from mpcache.text.tokenising import Tokenised

BATCHES_SORTED_TOGETHER = 20  # with more, the same texts would share a batch in every epoch
BATCH_ON_CPU, BATCH_ON_GPU = 32, 256  # for scoring


class TextSplit:
    """Gives the Features of a `frozen` backbone or, without one, the token ids and their mask."""

    noun = "texts"

    def __init__(
        self, texts: Tokenised, targets: np.ndarray, hardware: Hardware, frozen: nn.Module | None
    ) -> None:
        self.texts, self.device, self.ranks = texts, hardware.device, hardware.ranks
        self.targets = torch.from_numpy(targets).to(self.device)
        self._frozen = frozen and frozen.to(self.device)

    def __len__(self) -> int:
        return len(self.targets)

    def summaries(self, views: bool = False) -> Labelled:
        return Labelled(self._summaries, self.targets)

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        order = np.resize(random.permutation(len(self)), -(-len(self) // batch_size) * batch_size)
        pools = np.arange(len(order)) // (BATCHES_SORTED_TOGETHER * batch_size)
        order = order[np.lexsort((self.texts.lengths[order], pools))]
        for rows in random.permutation(order.reshape(-1, batch_size)):
            yield self._batch(rows[self.ranks.rank :: self.ranks.count])

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        return map(self._batch, self._in_parts(whole))

    def _in_parts(self, whole: bool) -> list[np.ndarray]:
        own, size = (
            self.ranks.share(len(self), whole),
            BATCH_ON_CPU if self.device.type == "cpu" else BATCH_ON_GPU,
        )
        return [own[start : start + size] for start in range(0, len(own), size)]

    def _batch(self, rows: np.ndarray) -> Batch:
        positions = upload(np.ascontiguousarray(rows), self.device)
        if self._frozen is None:
            return Batch(self._inputs(rows), self.targets[positions])
        summary = self._summaries[positions]  # text has no augmentation, so one pass serves every epoch
        return Batch(Features(summary, summary[:, :0, None]), self.targets[positions])

    def _inputs(self, rows: np.ndarray) -> Tensor:
        return upload(self.texts.batch(rows), self.device)

    @cached_property
    @torch.no_grad()
    def _summaries(self) -> Tensor:
        assert self._frozen
        own, count = [], len(self.ranks.share(len(self)))
        with progress("Encoding", count, self.noun) as advance, computing_in("fp32", self.device):
            for rows in self._in_parts(whole=False):
                own.append(self._frozen(self._inputs(rows)).summary.cpu().numpy())
                advance(len(rows))
        return torch.from_numpy(self.ranks.joined(own)).to(self.device)
