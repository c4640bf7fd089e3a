"""PSRP, the partially shared recalibration of MP+ (Gao et al., ICCV 2023).

Each token's MLP output f becomes (1 + U₁z)⊙f + U₂z, with z = ReLU(Du). u is the stream before the block's
second norm. ConvNeXt has no such stream, and there the authors' code takes f itself.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.tuning.families import CONVNEXT, WITH_ATTENTION, WITH_MLP, Site, family_of, sites_of
from mpcache.tuning.per_token import PerToken
from mpcache.tuning.tuning import Start, Tuning


@dataclass(frozen=True, kw_only=True)
class Psrp(Tuning):
    families = WITH_MLP
    learning_rate = 3e-3

    rank: int = 16

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        family = family_of(backbone.model)
        for site in sites_of(backbone.model):
            norm = None
            if family != CONVNEXT:  # the norm moves inside, so that the un-normalised stream arrives
                norm, site.block.norm2 = site.block.norm2, nn.Identity()
            site.block.mlp = added = Recalibrated(site, norm, self.rank)
            if family in WITH_ATTENTION:
                for layer in (added.down, added.scale, added.shift):
                    nn.init.trunc_normal_(layer.weight, std=0.02)
            if start is Start.NEUTRAL:
                added.scale.zeroed()
                added.shift.zeroed()
        return backbone


class Recalibrated(nn.Module):
    def __init__(self, site: Site, norm: nn.Module | None, rank: int) -> None:
        super().__init__()
        self.norm, self.mlp = norm, site.block.mlp
        self.down = PerToken(site.width, rank, site.channels_first, bias=False)
        self.scale = PerToken(rank, site.width, site.channels_first, bias=False)
        self.shift = PerToken(rank, site.width, site.channels_first, bias=False)

    def forward(self, stream: Tensor) -> Tensor:
        output = self.mlp(stream if self.norm is None else self.norm(stream))
        hidden = self.down(output if self.norm is None else stream).relu()
        return torch.addcmul(output + self.shift(hidden), self.scale(hidden), output)
