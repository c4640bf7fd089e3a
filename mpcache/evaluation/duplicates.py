"""Pairs of images that are copies, or nearly: resized, saved again, or shot a moment apart."""

from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.data.dataset import SPLITS, Item
from mpcache.evaluation.neighbours import BLOCK, most_similar
from mpcache.evaluation.whitening import Whitening, thinned

# Whitening weakens what the images of a class share, and so leaves what is particular to one picture.
SHRINKAGE, LEAST_SIMILARITY = 0.1, 0.8


class Duplicate(NamedTuple):
    image: int
    original: int  # of the same split or an earlier one
    similarity: float


def near_duplicates(items: list[Item], summaries: Tensor) -> list[Duplicate]:
    """Pair each image with its nearest one in each split. Pairs across splits come first, closest first."""
    values = F.normalize(summaries)
    values -= values.mean(dim=0)
    whitening = Whitening.of(thinned(values).cpu(), SHRINKAGE).to(values.device)
    for block in values.split(BLOCK):
        block.copy_(F.normalize(whitening(block)))
    names = np.array([item.split for item in items])
    splits = [rows for name in SPLITS if len(rows := np.flatnonzero(names == name))]
    pairs = {}
    for earlier, later in combinations_with_replacement(splits, 2):
        similarities, nearest = most_similar(values[later], values[earlier], 1 + (earlier is later))
        for row, place in torch.nonzero(similarities >= LEAST_SIMILARITY).tolist():
            image, original = int(later[row]), int(earlier[nearest[row, place]])
            if earlier is later:
                original, image = sorted((image, original))
            if image != original:
                is_copy = items[image].content == items[original].content
                pairs[image, original] = 1.0 if is_copy else min(1.0, float(similarities[row, place]))
    found = (Duplicate(*pair, similarity) for pair, similarity in pairs.items())
    return sorted(found, key=lambda pair: (names[pair.image] == names[pair.original], -pair.similarity))
