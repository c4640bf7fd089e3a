"""Recall@K by cosine distance, and in the Poincaré ball of Ermolov et al. (CVPR 2022)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.progress import progress

KS = (1, 2, 4, 8)
DISTANCES_AT_A_TIME = 2**22
WIDTH, CURVATURE, CLIP, TEMPERATURE = 128, 0.1, 2.3, 0.2
STEPS, RATE, CLASSES_IN_A_BATCH = 300, 1e-3, 128


class Space(NamedTuple):
    points: Tensor
    distances: Callable[[Tensor, Tensor], Tensor]  # [m, width], [n, width] → [m, n]


class PoincareMap(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, WIDTH)
        nn.init.orthogonal_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, summaries: Tensor) -> Tensor:
        """Map summaries into the ball. Clipping keeps points well inside, so they need no cap at its edge."""
        tangent = self.linear(summaries)
        tangent = tangent * (CLIP / (tangent.norm(dim=1, keepdim=True) + 1e-5)).clamp_max(1)
        length = (math.sqrt(CURVATURE) * tangent.norm(dim=1, keepdim=True)).clamp_min(1e-12)
        return tangent * length.tanh() / length


def cosine_distances(unit_rows: Tensor, unit_columns: Tensor) -> Tensor:
    return 1 - unit_rows @ unit_columns.T


def poincare_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """Compute pairwise distances from inner products, so that no [m, n, width] array is formed."""
    products, x2, y2 = rows @ columns.T, rows.square().sum(1, keepdim=True), columns.square().sum(1)
    squared = (x2 + y2 - 2 * products) / (1 - 2 * CURVATURE * products + CURVATURE**2 * x2 * y2)
    return 2 / math.sqrt(CURVATURE) * (CURVATURE * squared).clamp_min(1e-12).sqrt().atanh()


def trained_map(summaries: Tensor, labels: np.ndarray, seed: int) -> PoincareMap | None:
    """Train the map on batches of two images per class. Return None unless two classes have two images."""
    _, counts = np.unique(labels, return_counts=True)
    order, starts = np.argsort(labels, kind="stable"), counts.cumsum() - counts
    starts, counts = starts[counts > 1], counts[counts > 1]
    if len(counts) < 2:
        return None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = PoincareMap(summaries.shape[1]).to(summaries.device)
    random, size = np.random.default_rng(seed), min(CLASSES_IN_A_BATCH, len(counts))
    partners = torch.arange(2 * size, device=summaries.device).roll(size)
    optimiser = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        drawn = random.choice(len(counts), size, replace=False)
        first = random.integers(counts[drawn])
        second = (first + random.integers(1, counts[drawn])) % counts[drawn]
        points = model(summaries[order[np.concatenate([starts[drawn] + first, starts[drawn] + second])]])
        scores = (-poincare_distances(points, points) / TEMPERATURE).fill_diagonal_(-math.inf)
        optimiser.zero_grad()
        F.cross_entropy(scores, partners).backward()
        optimiser.step()
        schedule.step()
    return model.requires_grad_(False)


def recall_at_k(space: Space, labels: np.ndarray) -> dict[str, float]:
    """The share of the points that have one of their class among their K nearest others."""
    points, distances = space
    classes, hits = torch.from_numpy(labels).to(points.device), np.zeros(len(KS))
    step, nearest = max(1, DISTANCES_AT_A_TIME // len(points)), min(KS[-1], len(points) - 1)
    with progress("Searching", len(points)) as advance:
        for start in range(0, len(points), step):
            block = distances(points[start : start + step], points)
            block.diagonal(start).fill_(math.inf)
            is_kin = (
                classes[block.topk(nearest, largest=False).indices] == classes[start : start + step, None]
            )
            hits += [is_kin[:, :k].any(1).sum().item() for k in KS]
            advance(len(block))
    return {f"recall_at_{k}": float(found / len(points)) for k, found in zip(KS, hits, strict=True)}
