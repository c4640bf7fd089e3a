"""Heads that pool the tokens by a fixed formula or by learned queries."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.errors import require_between
from mpcache.features import Features
from mpcache.heads.head import Head
from mpcache.heads.layers import full_precision, require_covariance, zero_classifier
from mpcache.specs import TASK_NAMES, FeatureShape

NEWTON_SCHULZ_STEPS = 5
SMALLEST_LENGTH = 1e-6
MAX_MATRIX_SIDE = 512
EPSILON = 1e-8
QUERIES = 32


def unit_root(tokens: Tensor, steps: int = NEWTON_SCHULZ_STEPS) -> tuple[Tensor, Tensor]:
    """For X [batch, tokens, width]: the root of XᵀX divided by its trace, and X's length [batch, 1, 1]."""
    unit = F.normalize(tokens.flatten(1), eps=SMALLEST_LENGTH).view_as(tokens)
    length = (unit * tokens).sum((1, 2), keepdim=True)  # the sum of the squares could overflow float16
    tokens = unit
    # Each step's result is a polynomial, and XᵀX p(XᵀX) = Xᵀ p(XXᵀ) X: the smaller matrix will do.
    is_wide = tokens.shape[1] < tokens.shape[2]
    root = tokens @ tokens.transpose(1, 2) if is_wide else tokens.transpose(1, 2) @ tokens
    three_halves = 1.5 * torch.eye(root.shape[1], device=root.device, dtype=root.dtype)
    inverse = factor = three_halves - 0.5 * root
    for step in range(1, steps):
        root = root @ factor
        factor = torch.baddbmm(three_halves, inverse, root, alpha=-0.5)
        if is_wide or step < steps - 1:
            inverse = factor @ inverse
    return (tokens.transpose(1, 2) @ (inverse @ tokens) if is_wide else root @ factor), length


class PooledHead(Head):
    """Classifies the tokens as a fixed formula pools them, and perhaps the summary too."""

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


class AveragePooling(PooledHead):
    """Global average pooling: a linear classifier on the mean of the tokens."""

    learning_rate = 1e-2

    def __init__(self, shape: FeatureShape, classes: int, *, with_summary: bool = False) -> None:
        super().__init__(shape, classes, shape.token_width, with_summary)

    def pool(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


class CovariancePooling(MatrixHead):
    """Global covariance pooling: the covariance of the projected tokens."""

    def matrix(self, tokens: Tensor) -> Tensor:
        centred = tokens - tokens.mean(1, keepdim=True)
        return centred.transpose(1, 2) @ (centred / tokens.shape[1])


class BilinearPooling(MatrixHead):
    """Bilinear pooling (Lin et al., ICCV 2015): second moments, their signed roots, and unit length."""

    learning_rate = 1e-2  # its inputs are small: thousands of values with a length of 1

    def matrix(self, tokens: Tensor) -> Tensor:
        moments = tokens.transpose(1, 2) @ (tokens / tokens.shape[1])
        return moments.sign() * (moments.abs() + EPSILON).sqrt()

    def pool(self, tokens: Tensor) -> Tensor:
        return F.normalize(super().pool(tokens))


class RootCovariancePooling(MatrixHead):
    """iSQRT-COV (Li et al., CVPR 2018): the matrix square root of the projected tokens' covariance."""

    def matrix(self, tokens: Tensor) -> Tensor:
        root, length = unit_root(tokens - tokens.mean(1, keepdim=True))
        return root * (length / math.sqrt(tokens.shape[1]))


class AttentiveProbe(Head):
    """Efficient probing (Psomas et al., ICLR 2026): learned queries pool the tokens.

    Each query attends over the raw tokens and pools its own slice of one linear map of them. The map is
    applied after the pooling, which gives the same values for far less work.
    """

    tasks = TASK_NAMES
    learning_rate = 1e-3

    def __init__(self, shape: FeatureShape, classes: int) -> None:
        super().__init__()
        self.options = {}
        width = shape.token_width
        sliced = math.ceil(width / QUERIES)
        bound = 1 / math.sqrt(width)
        self.queries = nn.Parameter(0.02 * torch.randn(QUERIES, width))
        self.values = nn.Parameter(torch.empty(QUERIES, width, sliced).uniform_(-bound, bound))
        self.norm = nn.BatchNorm1d(QUERIES * sliced, affine=False)
        self.classifier = zero_classifier(QUERIES * sliced, classes)

    def forward(self, features: Features) -> Tensor:
        tokens = features.tokens
        scores = tokens @ (self.queries.T / math.sqrt(tokens.shape[2]))
        pooled = scores.transpose(1, 2).softmax(2) @ tokens  # [batch, queries, width]
        slices = (pooled.transpose(0, 1) @ self.values).transpose(0, 1)
        return self.classifier(self.norm(slices.flatten(1).float()))
