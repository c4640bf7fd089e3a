"""Choosing a learning rate, and how much of a linear probe to mix in, on the validation split.

Accuracy on a few hundred images is too noisy to choose by. The criterion is the cross-entropy at the best
temperature, which uses every image's margin and does not reward mere confidence.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpcache.devices import computing_in
from mpcache.heads.head import Head
from mpcache.training.metrics import accuracies, places_of_labels
from mpcache.training.sources import CachedSplit

SHARES = tuple(step / 10 for step in range(11))
INVERSE_TEMPERATURES = tuple(2 ** (step / 2) for step in range(-4, 7))


class Choice(NamedTuple):
    head: int  # its place among the candidates
    linear_share: float
    metrics: dict[str, float]  # on validation


@torch.no_grad()
def choose(heads: Sequence[Head], linear: Head | None, validation: CachedSplit) -> Choice:
    """One pass over the data scores every pair of head and share."""
    shares = SHARES if linear else (0.0,)
    weights = torch.tensor(shares, device=validation.device).view(-1, 1, 1)
    losses = np.zeros((len(heads), len(shares), len(INVERSE_TEMPERATURES)))
    own = []
    with computing_in("fp32", validation.device):
        for features, labels in validation.in_order():
            of_linear = linear(features) if linear else 0
            mixed = torch.stack([head(features) * (1 - weights) + of_linear * weights for head in heads])
            losses += np.stack(
                [_summed_loss(mixed * scale, labels) for scale in INVERSE_TEMPERATURES], axis=2
            )
            places = places_of_labels(mixed.cpu().numpy(), labels.cpu().numpy())
            own.append(places.clip(max=np.iinfo(np.int8).max).astype(np.int8))
    gathered = validation.ranks.gather((losses, own))
    total = np.sum([losses for losses, _ in gathered], axis=0).min(axis=2)
    head, share = np.unravel_index(total.argmin(), total.shape)
    places = np.concatenate([part[head, share] for _, parts in gathered for part in parts])
    return Choice(int(head), shares[share], accuracies(places, validation.labels))


def _summed_loss(logits: Tensor, labels: Tensor) -> np.ndarray:
    of_label = logits.log_softmax(-1)[..., torch.arange(len(labels), device=labels.device), labels]
    return -of_label.sum(-1).cpu().numpy()
