"""Global average pooling: a linear classifier on the mean of the tokens."""

from torch import Tensor

from mpcache.heads.pooled import PooledHead
from mpcache.specs import FeatureShape


class AveragePooling(PooledHead):
    learning_rate = 1e-2

    def __init__(self, shape: FeatureShape, classes: int, *, with_summary: bool = False) -> None:
        super().__init__(shape, classes, shape.token_width, with_summary)

    def pool(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)
