"""What training expects of a split, whether its features are cached or computed as needed."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mpcache.features import Batch
from mpcache.heads.head import Examples
from mpcache.ranks import Ranks


class Split(Examples, Protocol):
    noun: str  # what messages call its examples
    device: torch.device
    ranks: Ranks
    targets: Tensor

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        """Yield this rank's part of each batch for one epoch. The last batch is filled with repeats."""
        ...
