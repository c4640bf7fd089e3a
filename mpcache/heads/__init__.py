"""Features → logits. A head knows nothing of storage or timm. docs/architecture.md shows how to add one."""

from mpcache.heads.head import Head
from mpcache.heads.knn import NearestNeighbours
from mpcache.heads.linear import LinearProbe
from mpcache.heads.mlp import Perceptron
from mpcache.heads.mp import Mhc3, MomentProbe
from mpcache.heads.pooling import (
    AttentiveProbe,
    AveragePooling,
    BilinearPooling,
    CovariancePooling,
    RootCovariancePooling,
)
from mpcache.heads.ridge import RidgeProbe

HEADS: dict[str, type[Head]] = {
    "linear": LinearProbe,
    "knn": NearestNeighbours,
    "mp": MomentProbe,
    "attentive": AttentiveProbe,
    "ridge": RidgeProbe,
    "mlp": Perceptron,
    "gap": AveragePooling,
    "mhc3": Mhc3,
    "gcp": CovariancePooling,
    "bcnn": BilinearPooling,
    "isqrt-cov": RootCovariancePooling,
}
