"""Base classes for heads that pool tokens by a fixed formula, and may also classify the summary."""

import torch
from torch import Tensor, nn

from mpcache.errors import require_between
from mpcache.features import Features
from mpcache.heads.head import Head
from mpcache.heads.layers import full_precision, require_covariance, zero_classifier
from mpcache.specs import FeatureShape

MAX_MATRIX_SIDE = 512


class PooledHead(Head):
    def __init__(self, shape: FeatureShape, classes: int, pooled_width: int, with_summary: bool) -> None:
        super().__init__()
        self.options = {"with_summary": with_summary}
        self.classifier = zero_classifier(pooled_width, classes)
        self.first_order = zero_classifier(shape.summary_width, classes) if with_summary else None

    def pool(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, features: Features) -> Tensor:
        logits = self.classifier(self.pool(features.tokens))
        return logits if self.first_order is None else (logits + self.first_order(features.summary)) / 2


class MatrixHead(PooledHead):
    """Projects the tokens, and pools them to a symmetric matrix."""

    def __init__(
        self,
        shape: FeatureShape,
        classes: int,
        *,
        width: int = 64,
        triangle: bool = False,
        with_summary: bool = False,
    ) -> None:
        require_covariance(shape)
        require_between(2, MAX_MATRIX_SIDE, width=width)
        super().__init__(shape, classes, triangle_size(width) if triangle else width**2, with_summary)
        self.options |= {"width": width, "triangle": triangle}
        self.projection = nn.Linear(shape.token_width, width)
        self.flatten = UpperTriangle(width) if triangle else nn.Flatten()

    def matrix(self, tokens: Tensor) -> Tensor:
        """[batch, tokens, width] → [batch, width, width]."""
        raise NotImplementedError

    def pool(self, tokens: Tensor) -> Tensor:
        projected = self.projection(tokens).float()
        with full_precision(projected):
            return self.flatten(self.matrix(projected))


class UpperTriangle(nn.Module):
    positions: Tensor

    def __init__(self, side: int) -> None:
        super().__init__()
        rows, columns = torch.triu_indices(side, side)
        self.register_buffer("positions", rows * side + columns, persistent=False)

    def forward(self, matrices: Tensor) -> Tensor:
        return matrices.flatten(1).index_select(1, self.positions)


def triangle_size(side: int) -> int:
    return side * (side + 1) // 2
