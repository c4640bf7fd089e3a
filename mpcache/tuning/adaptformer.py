"""AdaptFormer (Chen et al., NeurIPS 2022): a branch beside each MLP, outside LayerScale and DropPath."""

from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import LayerScale
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.training_mode import TuningDropout
from mpcache.tuning.families import CONVNEXT, WITH_MLP, family_of, sites_of
from mpcache.tuning.per_token import PerToken
from mpcache.tuning.tuning import Start, Tuning

SCALE = 0.1
DROPOUT = 0.1
MLP_BRANCH = ("norm2", "mlp", "ls2", "drop_path2")


@dataclass(frozen=True, kw_only=True)
class AdaptFormer(Tuning):
    families = WITH_MLP
    learning_rate = 3e-3

    rank: int = 16

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        is_convnext = family_of(backbone.model) == CONVNEXT
        for block, width, channels_first in sites_of(backbone.model):
            if is_convnext:  # the whole block is one branch, so ours joins its shortcut
                block.shortcut = Beside(block.shortcut, width, self.rank, channels_first=True)
            else:
                block.mlp = Beside(_take_branch(block), width, self.rank, channels_first)
        return backbone


def _take_branch(block: Any) -> nn.Sequential:
    branch = nn.Sequential()
    if getattr(block, "gamma_2", None) is not None:  # EVA-02 and BEiT keep their LayerScale as a bare vector
        block.ls2 = LayerScale(len(block.gamma_2))
        block.ls2.gamma, block.gamma_2 = block.gamma_2, nn.Parameter(torch.ones_like(block.gamma_2), False)
    for name in MLP_BRANCH:
        if hasattr(block, name):
            branch.append(getattr(block, name))
            setattr(block, name, nn.Identity())
    return branch


class Beside(nn.Module):
    def __init__(self, branch: nn.Module, width: int, rank: int, channels_first: bool) -> None:
        super().__init__()
        self.branch, self.dropout = branch, TuningDropout(DROPOUT)
        self.down = PerToken(width, rank, channels_first)
        self.up = PerToken(rank, width, channels_first).zeroed()
        nn.init.zeros_(self.down.bias)

    def forward(self, stream: Tensor) -> Tensor:
        return self.branch(stream).add(self.up(self.dropout(self.down(stream).relu())), alpha=SCALE)
