"""Choosing a learning rate, and how much of a linear probe to mix in, on the validation split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from mpcache.devices import computing_in
from mpcache.heads.criterion import INVERSE_TEMPERATURES, losses_by_temperature
from mpcache.heads.head import Head
from mpcache.training.metrics import accuracies, places_of_labels
from mpcache.training.sources import CachedSplit

SHARES = tuple(step / 10 for step in range(11))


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
            losses += losses_by_temperature(mixed, labels)
            places = places_of_labels(mixed.cpu().numpy(), labels.cpu().numpy())
            own.append(places.clip(max=np.iinfo(np.int8).max).astype(np.int8))
    gathered = validation.ranks.gather((losses, own))
    total = np.sum([losses for losses, _ in gathered], axis=0).min(axis=2)
    head, share = np.unravel_index(total.argmin(), total.shape)
    places = np.concatenate([part[head, share] for _, parts in gathered for part in parts])
    return Choice(int(head), shares[share], accuracies(places, validation.labels))
