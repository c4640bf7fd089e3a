"""iSQRT-COV (Li et al., CVPR 2018): the matrix square root of the projected tokens' covariance."""

from torch import Tensor

from mpcache.heads.matrix_root import unit_root
from mpcache.heads.pooled import MatrixHead


class RootCovariancePooling(MatrixHead):
    def matrix(self, tokens: Tensor) -> Tensor:
        root, trace = unit_root(tokens - tokens.mean(1, keepdim=True))
        return root * (trace / tokens.shape[1]).sqrt()
