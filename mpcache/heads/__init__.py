"""Features → logits. A head knows nothing of storage or timm."""

from mpcache.heads.head import Head
from mpcache.heads.linear import LinearProbe
from mpcache.heads.mp import MomentProbe

HEADS: dict[str, type[Head]] = {"mp": MomentProbe, "linear": LinearProbe}
