"""Baselines: the same method as one would first write it, in eager float32 PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class PlainMomentProbe(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, 512)
        self.norm = nn.LayerNorm(128)
        first, second = (nn.Conv2d(3, 3, 3, stride=2, bias=False) for _ in range(2))
        self.second_order = nn.Sequential(first, nn.GELU(), second, nn.Flatten(), nn.Linear(2883, classes))
        self.first_order = nn.Linear(width, classes)

    def forward(self, summary: Tensor, tokens: Tensor) -> Tensor:
        groups = self.norm(self.projection(tokens).unflatten(2, (4, 128)).transpose(1, 2))
        groups = groups - groups.mean(2, keepdim=True)
        moments = groups[:, :-1].transpose(2, 3) @ groups[:, 1:] / tokens.shape[1]
        return (self.first_order(summary) + self.second_order(F.normalize(moments, dim=2))) / 2


class PlainTrainer:
    def __init__(self, width: int, classes: int, steps: int, device: torch.device) -> None:
        self.head = PlainMomentProbe(width, classes).to(device)
        self.optimiser = torch.optim.AdamW(self.head.parameters(), lr=1e-3, weight_decay=0.05)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimiser, 1e-3, total_steps=steps, pct_start=0.1, cycle_momentum=False
        )

    def step(self, summary: Tensor, tokens: Tensor, labels: Tensor) -> None:
        self.optimiser.zero_grad()
        F.cross_entropy(self.head(summary, tokens), labels, label_smoothing=0.1).backward()
        self.optimiser.step()
        self.schedule.step()
