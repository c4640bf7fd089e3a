"""A head's accuracy on a cached split, in float32 and with all tokens, as it will be served."""

import numpy as np
import torch

from mpcache.devices import computing_in
from mpcache.heads.head import Head
from mpcache.training.metrics import accuracies, places_of_labels
from mpcache.training.sources import CachedSplit


@torch.no_grad()
def score(head: Head, split: CachedSplit) -> dict[str, float]:
    with computing_in("fp32", split.device):
        own = [
            places_of_labels(head(b.features).cpu().numpy(), b.labels.cpu().numpy()) for b in split.in_order()
        ]
    return accuracies(
        np.concatenate([part for share in split.ranks.gather(own) for part in share]), split.labels
    )
