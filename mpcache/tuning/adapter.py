"""Adapters as in the VPT paper's baseline: each MLP's output f becomes f + Up(GELU(Down f)).

Only Up starts at zero. With both at zero, as in the VPT code, nothing but Up's bias would ever learn.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.tuning.families import WITH_MLP, Site, sites_of
from mpcache.tuning.per_token import PerToken
from mpcache.tuning.tuning import Start, Tuning

REDUCTION = 8


@dataclass(frozen=True, kw_only=True)
class Adapter(Tuning):
    families = WITH_MLP
    learning_rate = 1e-3

    rank: int | None = None  # None: an eighth of each block's width

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for site in sites_of(backbone.model):
            site.block.mlp = Adapted(site, self.rank or max(1, site.width // REDUCTION))
        return backbone


class Adapted(nn.Module):
    def __init__(self, site: Site, rank: int) -> None:
        super().__init__()
        self.mlp = site.block.mlp
        self.down = PerToken(site.width, rank, site.channels_first)
        self.up = PerToken(rank, site.width, site.channels_first).zeroed()

    def forward(self, values: Tensor) -> Tensor:
        output = self.mlp(values)
        return output + self.up(F.gelu(self.down(output)))
