"""What a backbone gives a head. The Features of middle blocks are the same from a cache as in a model.

Each token of a block's output is normalised, with no learned weights. The summary is the mean patch token,
after the class token if there is one. Several blocks are joined along their channels, on the coarsest grid.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.specs import BackboneSpec, BlockShape, FeatureShape, Size, pooled_grid, required_grid


class Features(NamedTuple):
    """What every backbone gives and every head reads."""

    summary: Tensor  # [batch, summary width]: what the model's own classifier reads
    tokens: Tensor  # [batch, tokens, token width]: patch tokens only, row by row

    @classmethod
    def of_summary(cls, summary: Tensor) -> "Features":
        return cls(summary, summary[:, :0, None])

    def in_float32(self) -> "Features":
        return Features(self.summary.float(), self.tokens.float())


class BlockOutput(NamedTuple):
    """A middle block's output, from which the later blocks go on."""

    tokens: Tensor  # [batch, tokens, width]: any class and register tokens, and then the patches
    patches: Tensor  # [batch, kept]: which patches these are; [batch, 0] if they are all there


class Labelled(NamedTuple):
    summary: Tensor  # [images, summary width]
    targets: Tensor


class Batch(NamedTuple):
    inputs: Any  # Features; for a model that holds its backbone, images or a BlockOutput
    targets: Tensor  # [batch] class indices, or [batch, outputs]

    def parts(self, count: int) -> list["Batch"]:
        if count == 1:
            return [self]
        if isinstance(self.inputs, Features | BlockOutput):
            inputs = list(map(type(self.inputs), *(values.tensor_split(count) for values in self.inputs)))
        else:
            inputs = self.inputs.tensor_split(count)
        return list(map(Batch, inputs, self.targets.tensor_split(count)))


def block_features(output: Tensor, prefix: int) -> Features:
    normalised = F.layer_norm(output.float(), output.shape[2:])
    patches = normalised[:, prefix:]
    mean = patches.mean(dim=1)
    return Features(torch.cat([normalised[:, 0], mean], dim=1) if prefix else mean, patches)


def block_feature_shape(block: BlockShape, backbone: BackboneSpec) -> FeatureShape:
    grid = pooled_grid(required_grid(block.tokens, backbone.preprocessing.crop), backbone.pool)
    return replace(block.feature_shape, tokens=math.prod(grid))


class Projection(nn.Module):
    """Puts each block's tokens on its principal axes. They keep their mean: MP learns far slower without."""

    axes: Tensor

    def __init__(self, axes: Sequence[np.ndarray]) -> None:
        super().__init__()
        self.register_buffer("axes", torch.block_diag(*map(torch.tensor, axes)))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens @ self.axes

    def undo(self, projected: Tensor) -> Tensor:
        """Return tokens of the full width that have this projection."""
        return projected @ self.axes.T


def joined_tokens(parts: Sequence[Tensor], count: int, size: Size) -> Tensor:
    """Average each part's grid down to `count` tokens, and join the parts' channels.

    Only a blend has parts with fewer tokens. They are padded, and their heads take the padding off again.
    """
    pooled = [part if part.shape[1] == count else _pooled(part, count, size) for part in parts]
    return torch.cat(pooled, dim=2) if len(pooled) > 1 else pooled[0]


def _pooled(tokens: Tensor, count: int, size: Size) -> Tensor:
    if tokens.shape[1] < count:
        return F.pad(tokens, (0, 0, 0, count - tokens.shape[1]))
    grid = required_grid(tokens.shape[1], size)
    coarser = (pooled_grid(grid, pool) for pool in range(2, max(grid) + 1))
    wanted = next((sides for sides in coarser if math.prod(sides) == count), None)
    wanted = wanted or required_grid(count, size)
    return F.adaptive_avg_pool2d(tokens.transpose(1, 2).unflatten(2, grid), wanted).flatten(2).transpose(1, 2)
