"""Batches of features from a cache."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mpcache.cache.reader import Cache
from mpcache.data.dataset import Item
from mpcache.devices import upload
from mpcache.features import Batch, BlockOutput, Features
from mpcache.heads.head import Labelled
from mpcache.ranks import Ranks
from mpcache.training.cached_inputs import CachedInputs, LastBlock, StartingBlock
from mpcache.training.token_stores import READ_BYTES, token_store

MIN_BLOCKS_IN_WINDOW = 128  # or a dataset that is sorted by class would show few classes at a time
EVALUATION_TOKENS = {"cpu": 2048, "mps": 16384, "cuda": 65536}  # on a CPU, a batch should fit its caches


class CachedSplit:
    """Serves a split's features from a cache. Summaries are small, and always held on the device."""

    noun = "images"

    def __init__(
        self,
        cache: Cache,
        items: list[Item],
        device: torch.device,
        ranks: Ranks,
        *,
        with_tokens: bool,
        inputs: CachedInputs | None = None,
        views: int = 0,
        max_bytes: int | None = None,
    ) -> None:
        self.cache, self.device, self.ranks = cache, device, ranks
        self._rows = np.stack([cache.catalog.rows(items, view) for view in range(views + 1)])
        self._inputs = inputs or LastBlock(cache)
        self._summaries = self._inputs.summaries(self._rows.ravel()).to(device)
        targets = cache.catalog.dataset.targets(items)
        self.targets = torch.from_numpy(targets).to(device)
        self._store = (
            token_store(cache, self._inputs.arrays, self._rows, device, ranks, max_bytes)
            if with_tokens
            else None
        )

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def is_streamed(self) -> bool:
        return self._store is not None and self._store.window_rows is not None

    def summaries(self, views: bool = False) -> Labelled:
        count = len(self._rows) if views else 1
        return Labelled(self._summaries[: count * len(self)], torch.cat([self.targets] * count))

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        count, tokens = len(self), self._inputs.tokens
        window, block = self._window_size(batch_size), 1
        if self.is_streamed:  # neighbours are read together, and shuffled again within the window
            row_bytes = self.cache.layout.bytes_with(self._inputs.arrays)
            block = max(1, min(READ_BYTES // row_bytes, window // MIN_BLOCKS_IN_WINDOW))
        blocks = random.permutation(-(-count // block))
        images = (blocks[:, None] * block + np.arange(block)).ravel()
        views = random.integers(len(self._rows), size=len(blocks)).repeat(block)
        order = np.resize((views * count + images)[images < count], -(-count // batch_size) * batch_size)
        windows = [order[i : i + window] for i in range(0, len(order), window)]
        if self.is_streamed or not isinstance(self._inputs, StartingBlock):  # otherwise, as in live training
            windows = [random.permutation(window) for window in windows]

        generator = torch.Generator(self.device).manual_seed(int(random.integers(2**63)))
        edges = torch.arange(kept_tokens + 1, device=self.device) * tokens // kept_tokens
        starts, widths = edges[:-1], edges.diff()
        own = slice(self.ranks.rank, None, self.ranks.count)

        def picks() -> Tensor:
            """Sample one token from each equal stretch: less noisy than a free draw, and cheaper."""
            draws = torch.randint(2**30, (batch_size, kept_tokens), generator=generator, device=self.device)
            return starts + draws[own] % widths

        own_windows = [window[own] for window in windows]
        return self._batches(
            own_windows, batch_size // self.ranks.count, picks if kept_tokens < tokens else None
        )

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        tokens = self._inputs.tokens if self._store else 1
        batch_size = max(1, min(1024, EVALUATION_TOKENS[self.device.type] // tokens))
        own = self.ranks.share(len(self), whole)
        window = self._window_size(batch_size)
        return self._batches([own[i : i + window] for i in range(0, len(own), window)], batch_size, None)

    def _window_size(self, batch_size: int) -> int:
        limit = self._store.window_rows if self._store else None
        return len(self) + batch_size if limit is None else max(1, limit // batch_size) * batch_size

    def _batches(
        self, windows: list[np.ndarray], batch_size: int, picks: Callable[[], Tensor] | None
    ) -> Iterator[Batch]:
        """Yield each window's batches. A window holds flat indices into the [views, images] table of rows."""
        rows = (self._rows.ravel()[window] for window in windows)
        gathers = self._store.open(rows) if self._store else [None] * len(windows)
        for window, gather in zip(windows, gathers, strict=True):
            positions = upload(np.ascontiguousarray(window), self.device)
            targets = self.targets[positions % len(self)]
            for start in range(0, len(window), batch_size):
                batch = slice(start, start + batch_size)
                summary = self._summaries.index_select(0, positions[batch])
                inputs: Features | BlockOutput = Features(summary, summary[:, :0, None])
                if gather:
                    inputs = self._inputs.batch(summary, partial(gather, batch), picks() if picks else None)
                yield Batch(inputs, targets[batch])
