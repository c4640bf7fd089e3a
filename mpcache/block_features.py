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
from mpcache.specs import BlockShape, FeatureShape


def block_features(output: Tensor, prefix: int) -> Features:
    normalised = F.layer_norm(output.float(), output.shape[2:])
    patches = normalised[:, prefix:]
    mean = patches.mean(dim=1)
    return Features(torch.cat([normalised[:, 0], mean], dim=1) if prefix else mean, patches)


def block_feature_shape(block: BlockShape, pool: int) -> FeatureShape:
    side = math.ceil(math.isqrt(block.tokens) / pool)
    summary_width = block.width * (2 if block.prefix else 1)
    return FeatureShape(summary_width=summary_width, tokens=side**2, token_width=block.width)


def joined_shape(shapes: Sequence[FeatureShape]) -> FeatureShape:
    return FeatureShape(
        summary_width=sum(shape.summary_width for shape in shapes),
        tokens=min(shape.tokens for shape in shapes),
        token_width=sum(shape.token_width for shape in shapes),
    )


def joined_tokens(parts: Sequence[Tensor], count: int) -> Tensor:
    """Average each part's square grid down to `count` tokens, and join the parts' channels."""
    pooled = [part if part.shape[1] == count else _pooled(part, math.isqrt(count)) for part in parts]
    return torch.cat(pooled, dim=2) if len(pooled) > 1 else pooled[0]


def _pooled(tokens: Tensor, side: int) -> Tensor:
    grid = tokens.transpose(1, 2).unflatten(2, (math.isqrt(tokens.shape[1]), -1))
    return F.adaptive_avg_pool2d(grid, side).flatten(2).transpose(1, 2)
