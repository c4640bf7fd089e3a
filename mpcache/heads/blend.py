"""A weighted sum of heads, each of which reads some of the blocks of one pass."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mpcache.features import Features
from mpcache.heads.head import Head
from mpcache.specs import FeatureShape, Json

BLEND = "blend"


class Blend(Head):
    """Only `fit` makes one. Each member has its `head`, `options`, `parts`, `tokens` and `weight`."""

    def __init__(self, shape: FeatureShape, members: list[Json], heads: Sequence[Head]) -> None:
        super().__init__()
        self.options = {"members": members}
        self.heads = nn.ModuleList(heads)
        self.reads_tokens = any(head.reads_tokens for head in heads)
        self._widths = list(map(list, zip(*shape.widths, strict=True)))

    def forward(self, features: Features) -> Tensor:
        summaries = features.summary.split(self._widths[0], 1)
        tokens = features.tokens.split(self._widths[1], 2) if self.reads_tokens else ()
        terms = []
        for member, head in zip(self.options["members"], self.heads, strict=True):
            inputs = Features.of_summary(torch.cat([summaries[part] for part in member["parts"]], 1))
            if head.reads_tokens:
                parts = [tokens[part][:, : member["tokens"]] for part in member["parts"]]
                inputs = inputs._replace(tokens=torch.cat(parts, 2))
            terms.append(member["weight"] * head(inputs))
        return torch.stack(terms).sum(0)

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """Each head loads its own, since some first take their sizes from it."""
        for number, head in enumerate(self.heads):
            prefix = f"heads.{number}."
            head.load_state_dict(
                {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
            )
