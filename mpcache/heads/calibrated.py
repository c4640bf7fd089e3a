import torch
from torch import Tensor, nn

from mpcache.features import Features
from mpcache.heads.head import Head


class CalibratedHead(nn.Module):
    """Scales a head's outputs by its temperature or, for regression, back to the targets' units."""

    scale: Tensor
    shift: Tensor

    def __init__(self, head: Head, scale: list[float], shift: list[float]) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, features: Features) -> Tensor:
        return self.head(features) * self.scale + self.shift
