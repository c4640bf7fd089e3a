"""Global covariance pooling: the covariance of the projected tokens."""

from torch import Tensor

from mpcache.heads.pooled import MatrixHead


class CovariancePooling(MatrixHead):
    def matrix(self, tokens: Tensor) -> Tensor:
        centred = tokens - tokens.mean(1, keepdim=True)
        return centred.transpose(1, 2) @ centred / tokens.shape[1]
