"""Bilinear pooling (Lin et al., ICCV 2015): second moments, their signed roots, and unit length."""

import torch.nn.functional as F
from torch import Tensor

from mpcache.heads.pooled import MatrixHead

EPSILON = 1e-8


class BilinearPooling(MatrixHead):
    learning_rate = 1e-2  # its inputs are small: thousands of values with a length of 1

    def matrix(self, tokens: Tensor) -> Tensor:
        moments = tokens.transpose(1, 2) @ tokens / tokens.shape[1]
        return moments.sign() * (moments.abs() + EPSILON).sqrt()

    def pool(self, tokens: Tensor) -> Tensor:
        return F.normalize(super().pool(tokens))
