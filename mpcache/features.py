from typing import NamedTuple

from torch import Tensor


class Features(NamedTuple):
    """What every backbone gives and every head reads."""

    summary: Tensor  # [batch, summary width]: what the model's own classifier reads
    tokens: Tensor  # [batch, tokens, token width]: patch tokens only, row by row
