"""A map of the tokens that drove one output of a model, and a check of that map.

The map holds integrated gradients (Sundararajan et al., 2017), summed over each token's patch, on the way
from a plain grey image to the real one. It needs only gradients, and so suits every backbone and head.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.sizes import Grid

STEPS = 4
OWN_SHARE = 0.25  # of a token's value; the rest is the mean of its neighbourhood, which is less noisy
MASKED_SHARE, RANDOM_MASKS = 0.2, 3


@dataclass(frozen=True)
class MaskedImage:
    """`score` maps pixels [batch, height, width, 3] to one number for each image."""

    score: Callable[[Tensor], Tensor]
    pixels: Tensor  # [height, width, 3]
    grey: Tensor  # [3]
    grid: Grid

    def token_map(self) -> Tensor:
        """Return how much each token raised the score, as [rows, columns]."""
        levels = (torch.arange(STEPS, device=self.pixels.device) + 0.5) / STEPS
        masks = levels[:, None, None].repeat(1, *self.grid).requires_grad_()
        gradients = torch.autograd.grad(self._scores(masks).sum(), masks)[0].mean(dim=0)
        return F.avg_pool2d(gradients[None], 3, 1, 1, count_include_pad=False)[0].lerp(gradients, OWN_SHARE)

    @torch.no_grad()
    def check(self, token_map: Tensor) -> dict[str, float]:
        """Return the score of the whole image, with the map's top tokens grey, and with random ones grey."""
        count, generator = token_map.numel(), torch.Generator().manual_seed(0)
        orders = [token_map.flatten().argsort(descending=True).cpu()]
        orders += [torch.randperm(count, generator=generator) for _ in range(RANDOM_MASKS)]
        masks = torch.ones(1 + len(orders), count)
        masks[1:].scatter_(1, torch.stack(orders)[:, : max(1, round(count * MASKED_SHARE))], 0)
        scores = self._scores(masks.unflatten(1, self.grid).to(self.pixels.device))
        return {
            "whole": float(scores[0]),
            "top_masked": float(scores[1]),
            "random_masked": float(scores[2:].mean()),
        }

    def _scores(self, masks: Tensor) -> Tensor:
        kept = F.interpolate(masks[:, None], self.pixels.shape[:2])[:, 0, :, :, None]
        return self.score(self.grey + kept * (self.pixels - self.grey))
