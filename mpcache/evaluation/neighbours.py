"""Finding the most similar rows, a block at a time, so that memory does not grow with the pairs."""

import torch
from torch import Tensor

from mpcache.progress import progress

BLOCK = 2048


def most_similar(queries: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each query's largest dot products with the rows, largest first, and those rows' indices."""
    found = []
    with progress("Searching", len(queries)) as advance:
        for part in queries.split(BLOCK):
            values, indices = part.new_empty(len(part), 0), part.new_empty(len(part), 0, dtype=torch.long)
            for start in range(0, len(rows), BLOCK):
                block = rows[start : start + BLOCK]
                best = (part @ block.T).topk(min(count, len(block)))
                values, indices = (
                    torch.cat([values, best.values], 1),
                    torch.cat([indices, best.indices + start], 1),
                )
                values, kept = values.topk(min(count, values.shape[1]))
                indices = indices.gather(1, kept)
            found.append((values, indices))
            advance(len(part))
    return torch.cat([values for values, _ in found]), torch.cat([indices for _, indices in found])
