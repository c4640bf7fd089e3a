"""The Features that a head reads from middle blocks. They are the same from a cache as in an exported model.

Each token of a block's output is normalised, with no learned weights. The summary is the mean patch token,
after the class token if there is one. Several blocks are joined along their channels, on the coarsest grid.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.features import Features
from mpcache.sizes import Size, pooled_grid, required_grid
from mpcache.specs import BackboneSpec, BlockShape, FeatureShape


def block_features(output: Tensor, prefix: int) -> Features:
    normalised = F.layer_norm(output.float(), output.shape[2:])
    patches = normalised[:, prefix:]
    mean = patches.mean(dim=1)
    return Features(torch.cat([normalised[:, 0], mean], dim=1) if prefix else mean, patches)


def block_feature_shape(block: BlockShape, backbone: BackboneSpec) -> FeatureShape:
    grid = pooled_grid(required_grid(block.tokens, backbone.preprocessing.crop), backbone.pool)
    summary_width = block.width * (2 if block.prefix else 1)
    return FeatureShape(summary_width=summary_width, tokens=math.prod(grid), token_width=block.width)


def joined_shape(shapes: Sequence[FeatureShape]) -> FeatureShape:
    return FeatureShape(
        summary_width=sum(shape.summary_width for shape in shapes),
        tokens=min(shape.tokens for shape in shapes),
        token_width=sum(shape.token_width for shape in shapes),
    )


def joined_tokens(parts: Sequence[Tensor], count: int, size: Size) -> Tensor:
    """Average each part's grid down to `count` tokens, and join the parts' channels."""
    pooled = [part if part.shape[1] == count else _pooled(part, count, size) for part in parts]
    return torch.cat(pooled, dim=2) if len(pooled) > 1 else pooled[0]


def _pooled(tokens: Tensor, count: int, size: Size) -> Tensor:
    grid = required_grid(tokens.shape[1], size)
    coarser = (pooled_grid(grid, pool) for pool in range(2, max(grid) + 1))
    wanted = next((one for one in coarser if math.prod(one) == count), None) or required_grid(count, size)
    return F.adaptive_avg_pool2d(tokens.transpose(1, 2).unflatten(2, grid), wanted).flatten(2).transpose(1, 2)
