"""LoRA (Hu et al., ICLR 2022) on the query and value projections: W + BA, so alpha equals the rank."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.tuning.families import WITH_ATTENTION, sites_of
from mpcache.tuning.tuning import Foldable, Start, Tuning


@dataclass(frozen=True, kw_only=True)
class Lora(Tuning):
    families = WITH_ATTENTION
    learning_rate = 1.5e-3

    rank: int = 8

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        for site in sites_of(backbone.model):
            site.block.attn.qkv = LowRankUpdated(site.block.attn.qkv, self.rank)
        return backbone


class LowRankUpdated(Foldable):
    def __init__(self, qkv: nn.Linear, rank: int) -> None:
        super().__init__()
        self.qkv = qkv
        self.query_down, self.value_down = (nn.Linear(qkv.in_features, rank, bias=False) for _ in range(2))
        self.query_up, self.value_up = (nn.Linear(rank, qkv.out_features // 3, bias=False) for _ in range(2))
        nn.init.zeros_(self.query_up.weight)
        nn.init.zeros_(self.value_up.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).chunk(3, dim=-1)
        query = query + self.query_up(self.query_down(tokens))
        value = value + self.value_up(self.value_down(tokens))
        return torch.cat([query, key, value], dim=-1)

    def folded(self) -> nn.Module:
        query, _, value = self.qkv.weight.chunk(3)
        query.addmm_(self.query_up.weight, self.query_down.weight)
        value.addmm_(self.value_up.weight, self.value_down.weight)
        return self.qkv
