"""A timm model as a stem, a list of blocks and a last norm, so that a range of its blocks can run alone.

The blocks of Swin, ConvNeXt and ResNet are their stages.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from timm.models import ConvNeXt, ResNet, SwinTransformer, VisionTransformer
from torch import Tensor

Layer = Callable[[Tensor], Tensor]


class Blocks(NamedTuple):
    stem: list[Layer]
    blocks: list[Layer]
    end: list[Layer]


def blocks_of(model: Any) -> Blocks | None:
    """Split a model, or return None for other architectures. Call again after a tuning replaces modules."""
    if isinstance(model, VisionTransformer):
        stem: list[Layer] = [model.patch_embed, model._pos_embed, model.patch_drop, model.norm_pre]
        return Blocks(stem, list(model.blocks), [model.norm])
    if isinstance(model, SwinTransformer):
        return Blocks([model.patch_embed], list(model.layers), [model.norm])
    if isinstance(model, ConvNeXt):
        return Blocks([model.stem], list(model.stages), [model.norm_pre])
    if isinstance(model, ResNet):
        stages = [getattr(model, f"layer{number}") for number in range(1, 5)]
        return Blocks([model.conv1, model.bn1, model.act1, model.maxpool], stages, [])
    return None


def run_layers(layers: list[Layer], values: Tensor) -> Tensor:
    for layer in layers:
        values = layer(values)
    return values
