"""A tuned backbone and its head as one model, and copies of models that share what is frozen."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from mpcache.features import BlockOutput

Model = TypeVar("Model", bound=nn.Module)


class Network(nn.Module):
    def __init__(self, backbone: Any, head: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, inputs: Tensor | BlockOutput) -> Tensor:
        return self.head(self.backbone(inputs).in_float32())


def clone(model: Model) -> Model:
    return copy.deepcopy(model, {id(p): p for p in model.parameters() if not p.requires_grad})


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def parameter_count(model: nn.Module) -> int:
    return sum(values.numel() for values in trainable(model).values())
