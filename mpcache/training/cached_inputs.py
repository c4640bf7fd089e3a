"""The three things that a model can take from a cache, and how each is made of the stored arrays."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mpcache.block_features import block_feature_shape, block_features, joined_shape, joined_tokens
from mpcache.cache.layout import block_array
from mpcache.cache.reader import Cache
from mpcache.features import BlockOutput, Features
from mpcache.progress import progress
from mpcache.specs import BlockShape

BYTES_AT_A_TIME = 2**22

# Gives a batch's rows of an array: whole, or at the positions [batch, kept].
Take = Callable[[str, Tensor | None], Tensor]


class CachedInputs(Protocol):
    arrays: list[str]  # the large arrays that a batch needs
    tokens: int  # the patches in an image

    def summaries(self, rows: np.ndarray) -> Tensor: ...

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> Features | BlockOutput:
        """A model's inputs, with all the patches or only the `picks` [batch, kept]."""
        ...


class LastBlock:
    """The backbone's own Features."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.tokens = cache, cache.layout.shape.tokens
        self.arrays: list[str] = [name for name in ("scales", "tokens") if name in cache.layout.features]

    def summaries(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.cache.read_into("summary", rows, self.cache.empty("summary", len(rows))))

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> Features:
        tokens = take("tokens", picks).float()
        return Features(
            summary, tokens.mul_(take("scales", picks).unsqueeze(2)) if "scales" in self.arrays else tokens
        )


class JoinedBlocks:
    """The Features of some middle blocks, and perhaps of the last one too."""

    def __init__(self, cache: Cache, numbers: Sequence[int]) -> None:
        layout = cache.layout
        self.cache, self.middle = cache, [block for block in layout.blocks if block.number in numbers]
        self.last = LastBlock(cache) if layout.depth in numbers else None
        self.arrays = [block_array(block.number) for block in self.middle] + (
            self.last.arrays if self.last else []
        )
        shapes = [block_feature_shape(block, layout.backbone) for block in self.middle]
        self.shape = joined_shape(shapes + ([layout.shape] if self.last else []))
        self.tokens = self.shape.tokens
        grids = {block.tokens for block in self.middle} | ({self.last.tokens} if self.last else set())
        self._needs_pooling = grids != {self.tokens}

    def summaries(self, rows: np.ndarray) -> Tensor:
        parts = [self._summaries_of(block, rows) for block in self.middle]
        return torch.cat(parts + ([self.last.summaries(rows)] if self.last else []), dim=1)

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> Features:
        if picks is not None and self._needs_pooling:  # the picks are among the pooled tokens
            return Features(
                summary, self.batch(summary, take, None).tokens.take_along_dim(picks.unsqueeze(2), 1)
            )
        parts = [block_features(_sample(block, take, picks), block.prefix) for block in self.middle]
        parts += [self.last.batch(summary, take, picks)] if self.last else []
        size = self.cache.layout.backbone.preprocessing.crop
        count = self.tokens if picks is None else picks.shape[1]
        return Features(summary, joined_tokens([part.tokens for part in parts], count, size))

    def _summaries_of(self, block: BlockShape, rows: np.ndarray) -> Tensor:
        name = block_array(block.number)
        step = max(1, BYTES_AT_A_TIME // self.cache.layout.features[name].row_bytes)
        summaries = torch.empty(
            len(rows), block_feature_shape(block, self.cache.layout.backbone).summary_width
        )
        with progress(f"Summarising block {block.number}", len(rows)) as advance:
            for start in range(0, len(rows), step):
                part = rows[start : start + step]
                output = torch.from_numpy(self.cache.read_into(name, part, self.cache.empty(name, len(part))))
                summaries[start : start + step] = block_features(output, block.prefix).summary
                advance(len(part))
        return summaries


class StartingBlock:
    """One block's output as it was computed, for a tuning of the blocks after it."""

    def __init__(self, cache: Cache, number: int) -> None:
        [self.block] = (block for block in cache.layout.blocks if block.number == number)
        self.arrays, self.tokens = [block_array(number)], self.block.tokens

    def summaries(self, rows: np.ndarray) -> Tensor:
        return torch.empty(len(rows), 0)  # the tuning changes them

    def batch(self, summary: Tensor, take: Take, picks: Tensor | None) -> BlockOutput:
        return BlockOutput(
            _sample(self.block, take, picks).float(), summary.long() if picks is None else picks
        )


def cached_inputs(cache: Cache, blocks: Sequence[int] = (), from_block: int | None = None) -> CachedInputs:
    if from_block:
        return StartingBlock(cache, from_block)
    return JoinedBlocks(cache, blocks) if blocks else LastBlock(cache)


def _sample(block: BlockShape, take: Take, picks: Tensor | None) -> Tensor:
    """Take a block's class and register tokens, and the picked patches."""
    if picks is not None:
        prefix = torch.arange(block.prefix, device=picks.device).expand(len(picks), -1)
        picks = torch.cat([prefix, picks + block.prefix], dim=1)
    return take(block_array(block.number), picks)
