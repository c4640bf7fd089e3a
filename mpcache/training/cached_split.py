"""Batches of features from a cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mpcache.cache.codec import from_integers
from mpcache.cache.layout import LAST, feature_arrays
from mpcache.cache.reader import Cache
from mpcache.data.dataset import Item
from mpcache.features import (
    Batch,
    BlockOutput,
    Features,
    Labelled,
    block_feature_shape,
    block_features,
    joined_tokens,
)
from mpcache.runtime.progress import progress
from mpcache.runtime.ranks import Ranks
from mpcache.specs import BlockShape, FeatureShape
from mpcache.training.scoring import Split
from mpcache.training.token_stores import READ_BYTES, token_store

BYTES_AT_A_TIME = 2**22
MIN_BLOCKS_IN_WINDOW = 128  # or a dataset that is sorted by class would show few classes at a time
EVALUATION_TOKENS = {"cpu": 2048, "mps": 16384, "cuda": 65536}  # on a CPU, a batch should fit its caches

# Gives a batch's rows of an array: whole, or at the positions [batch, kept].
Take = Callable[[str, Tensor | None], Tensor]


class StoredFeatures:
    """Features that the cache holds as a head reads them: the backbone's own, or those of a compact block."""

    def __init__(self, cache: Cache, block: int = LAST) -> None:
        features = cache.layout.features
        self.cache = cache
        self._names = feature_arrays(block)
        basis = cache.catalog.bases.get(block)
        self._mean = torch.from_numpy(basis.mean @ basis.axes) if basis else None  # as a Projection leaves it
        self.arrays = [name for name in (self._names.scales, self._names.tokens) if name in features]
        self.tokens = cache.layout.shape.tokens if block == LAST else features[self._names.tokens].shape[0]

    def summaries(self, rows: np.ndarray) -> Tensor:
        return _read(self.cache, self._names.summary, rows)

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> Features:
        tokens = take(self._names.tokens, picks).float()
        if self._names.scales in self.arrays:
            tokens = from_integers(tokens, take(self._names.scales, picks))
        if self._mean is not None:
            self._mean = self._mean.to(tokens.device)
            tokens += self._mean
        return Features(summary, tokens)


class MiddleBlock:
    """Features that are computed from a block's output."""

    def __init__(self, cache: Cache, block: BlockShape) -> None:
        self.cache = cache
        self._block = block
        self.arrays = [feature_arrays(block.number).tokens]
        self.tokens = block.tokens

    def summaries(self, rows: np.ndarray) -> Tensor:
        block = self._block
        [name] = self.arrays
        step = max(1, BYTES_AT_A_TIME // self.cache.layout.features[name].row_bytes)
        summaries = torch.empty(len(rows), block.feature_shape.summary_width)
        with progress(f"Summarising block {block.number}", len(rows)) as advance:
            for start in range(0, len(rows), step):
                output = _read(self.cache, name, rows[start : start + step])
                summaries[start : start + step] = block_features(output, block.prefix).summary
                advance(len(output))
        return summaries

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> Features:
        return Features(summary, block_features(_sample(self._block, take, picks), self._block.prefix).tokens)


class JoinedBlocks:
    """The Features of some middle blocks, and perhaps of the last one too."""

    def __init__(self, cache: Cache, numbers: Sequence[int], tokens: int | None = None) -> None:
        """By default, they are pooled to the fewest `tokens` that any of them has."""
        layout = cache.layout
        self.cache = cache
        middle = [block for block in layout.blocks if block.number in numbers]
        shapes = [block_feature_shape(block, layout.backbone) for block in middle]
        self._parts = [
            StoredFeatures(cache, block.number) if layout.is_compact else MiddleBlock(cache, block)
            for block in middle
        ]
        if layout.depth in numbers:
            self._parts.append(StoredFeatures(cache))
            shapes.append(layout.shape)
        self.arrays = [name for part in self._parts for name in part.arrays]
        self.shape = FeatureShape.joined(shapes)
        self.tokens = tokens or self.shape.tokens
        self._needs_pooling = any(part.tokens != self.tokens for part in self._parts)

    def summaries(self, rows: np.ndarray) -> Tensor:
        return torch.cat([part.summaries(rows) for part in self._parts], dim=1)

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> Features:
        if picks is not None and self._needs_pooling:  # the picks are among the pooled tokens
            tokens = self.batch(summary, take, None).tokens
            return Features(summary, tokens.take_along_dim(picks.unsqueeze(2), 1))
        parts = [part.batch(summary, take, picks) for part in self._parts]
        size = self.cache.layout.backbone.preprocessing.crop
        count = self.tokens if picks is None else picks.shape[1]
        return Features(summary, joined_tokens([part.tokens for part in parts], count, size))


class StartingBlock:
    """One block's output as it was computed, for a tuning of the blocks after it."""

    def __init__(self, cache: Cache, number: int) -> None:
        [self.block] = (block for block in cache.layout.blocks if block.number == number)
        self.arrays = [feature_arrays(number).tokens]
        self.tokens = self.block.tokens

    def summaries(self, rows: np.ndarray) -> Tensor:
        return torch.empty(len(rows), 0)  # the tuning changes them

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> BlockOutput:
        tokens = _sample(self.block, take, picks).float()
        return BlockOutput(tokens, summary.long() if picks is None else picks)


class BothBranches:
    """For a blend: frozen blocks, and the block from which its tuning starts."""

    def __init__(self, frozen: JoinedBlocks, start: StartingBlock) -> None:
        self._frozen = frozen
        self._start = start
        self.arrays = list(dict.fromkeys(frozen.arrays + start.arrays))
        self.tokens = start.tokens
        self.summaries = frozen.summaries

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> tuple[Features, BlockOutput]:
        return self._frozen.batch(summary, take, None), self._start.batch(summary[:, :0], take, None)


# Each has the large `arrays` that a batch needs, and an image's number of `tokens`. Its `batch` gives a
# model's inputs, with all the patches or only the `picks` [batch, kept].
CachedInputs = StoredFeatures | JoinedBlocks | StartingBlock | BothBranches


def cached_inputs(
    cache: Cache, blocks: Sequence[int] = (), from_block: int | None = None, tokens: int | None = None
) -> CachedInputs:
    if from_block:
        start = StartingBlock(cache, from_block)
        return BothBranches(JoinedBlocks(cache, blocks, tokens), start) if blocks else start
    return JoinedBlocks(cache, blocks, tokens) if blocks else StoredFeatures(cache)


def _read(cache: Cache, name: str, rows: np.ndarray) -> Tensor:
    return torch.from_numpy(cache.read_into(name, rows, cache.empty(name, len(rows))))


def _sample(block: BlockShape, take: Take, picks: Tensor | None) -> Tensor:
    """Take a block's class and register tokens, and the picked patches."""
    if picks is not None:
        prefix = torch.arange(block.prefix, device=picks.device).expand(len(picks), -1)
        picks = torch.cat([prefix, picks + block.prefix], dim=1)
    return take(feature_arrays(block.number).tokens, picks)


class CachedSplit(Split):
    """Serves a split's features from a cache. Summaries are small, and always held on the device."""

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
        super().__init__(cache.catalog.dataset, items, device, ranks)
        self.cache = cache
        self._rows = np.stack([cache.catalog.rows(items, view) for view in range(views + 1)])
        self._inputs = inputs or StoredFeatures(cache)
        self._summaries = self._inputs.summaries(self._rows.ravel()).to(device)
        self._store = None
        if with_tokens:
            self._store = token_store(cache, self._inputs.arrays, self._rows, device, ranks, max_bytes)
            self.is_streamed = self._store.window_rows is not None

    def summaries(self, views: bool = False) -> Labelled:
        count = len(self._rows) if views else 1
        return Labelled(self._summaries[: count * len(self)], torch.cat([self.targets] * count))

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        count = len(self)
        tokens = self._inputs.tokens
        window = self._window_size(batch_size)
        block = 1
        if self.is_streamed:  # neighbours are read together, and shuffled again within the window
            row_bytes = self.cache.layout.bytes_with(self._inputs.arrays)
            block = max(1, min(READ_BYTES // row_bytes, window // MIN_BLOCKS_IN_WINDOW))
        blocks = random.permutation(math.ceil(count / block))
        images = (blocks[:, None] * block + np.arange(block)).ravel()
        views = random.integers(len(self._rows), size=len(blocks)).repeat(block)
        order = self._padded((views * count + images)[images < count], batch_size)
        windows = [order[i : i + window] for i in range(0, len(order), window)]
        if self.is_streamed or not isinstance(self._inputs, StartingBlock):  # otherwise, as in live training
            windows = [random.permutation(window) for window in windows]

        generator = torch.Generator(self.device).manual_seed(int(random.integers(2**63)))
        edges = torch.arange(kept_tokens + 1, device=self.device) * tokens // kept_tokens
        starts = edges[:-1]
        widths = edges.diff()
        of_rank = slice(self.ranks.rank, None, self.ranks.count)

        def picks() -> Tensor:
            """Sample one token from each equal stretch: less noisy than a free draw, and cheaper."""
            draws = torch.randint(2**30, (batch_size, kept_tokens), generator=generator, device=self.device)
            return starts + draws[of_rank] % widths

        windows = [window[of_rank] for window in windows]
        return self._batches(windows, batch_size // self.ranks.count, picks if kept_tokens < tokens else None)

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        tokens = self._inputs.tokens if self._store else 1
        batch_size = max(1, min(1024, EVALUATION_TOKENS[self.device.type] // tokens))
        return self._batches(self.rank_batches(self._window_size(batch_size), whole), batch_size, None)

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
            positions = self._upload(window)
            targets = self.targets[positions % len(self)]
            for start in range(0, len(window), batch_size):
                batch = slice(start, start + batch_size)
                summary = self._summaries.index_select(0, positions[batch])
                inputs: object = Features.of_summary(summary)
                if gather:
                    inputs = self._inputs.batch(summary, partial(gather, batch), picks() if picks else None)
                yield Batch(inputs, targets[batch])
