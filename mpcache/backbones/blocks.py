"""A timm model as a stem, a list of blocks and a last norm, so that a range of its blocks can run alone.

The blocks of Swin, ConvNeXt and ResNet are their stages. Whatever the model, what passes between blocks is
handed out as tokens [batch, tokens, width]: any class and register tokens, then the patches row by row.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from timm.models import Beit, ConvNeXt, Eva, ResNet, SwinTransformer, VisionTransformer
from torch import Tensor, nn

from mpcache.specs import Size, required_grid, sides

Layer = Callable[[Tensor], Tensor]


class Blocks:
    """A view of a model. This base class fits models that keep their blocks in one list."""

    list_name: ClassVar[str] = "blocks"
    can_drop_tokens: ClassVar[bool] = False  # whether the blocks can run on a sample of the patches

    def __init__(self, model: Any, size: Size) -> None:
        self.model = model
        self.size = size

    def __len__(self) -> int:
        return len(self.modules())

    @property
    def prefix(self) -> int:
        return getattr(self.model, "num_prefix_tokens", 0)

    def modules(self) -> list[nn.Module]:
        return list(getattr(self.model, self.list_name))

    def keep(self, kept: slice) -> None:
        """Remove the other blocks from the model."""
        setattr(self.model, self.list_name, nn.Sequential(*self.modules()[kept]))

    def stem(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def layers(self, patches: Tensor | None = None) -> list[Layer]:
        """The blocks, ready to call. `patches` [batch, kept] says which patches a sample has kept."""
        arguments = self.arguments(patches)
        return [partial(block, **arguments) for block in self.modules()]

    def arguments(self, patches: Tensor | None) -> dict[str, Tensor | None]:
        """What each block takes beside its input."""
        return {}

    def end(self, output: Tensor) -> Tensor:
        return self.model.norm(output)

    def as_tokens(self, output: Tensor) -> Tensor:
        return output

    def from_tokens(self, tokens: Tensor) -> Tensor:
        return tokens


class VitBlocks(Blocks):
    can_drop_tokens = True

    @property
    def grid(self) -> tuple[int, int]:
        return self.model.patch_embed.dynamic_feat_size(sides(self.size))

    def stem(self, pixels: Tensor) -> Tensor:
        model = self.model
        return model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(pixels))))

    def arguments(self, patches: Tensor | None) -> dict[str, Tensor | None]:
        """Attention biases that let each sampled patch stand for those that were left out.

        Without them, a token would attend far more to itself and to the class token than in evaluation.
        """
        if patches is None:
            return {}
        kept = patches.shape[1]
        size = self.prefix + kept
        log_weight = math.log(math.prod(self.grid) / kept)
        biases = torch.full((size, size), log_weight, device=patches.device).fill_diagonal_(0)
        biases[:, : self.prefix] = 0
        return {"attn_mask": biases}


class EvaBlocks(VitBlocks):
    """Each block rotates its queries and keys by the patches' positions."""

    def stem(self, pixels: Tensor) -> Tensor:
        tokens, _ = self.model._pos_embed(self.model.patch_embed(pixels))
        return self.model.norm_pre(tokens)

    def arguments(self, patches: Tensor | None) -> dict[str, Tensor | None]:
        rope = None if self.model.rope is None else self.model.rope.get_embed(self.grid)
        if rope is not None and patches is not None:
            rope = rope[patches].unsqueeze(1)  # the new axis is for the attention heads
        return super().arguments(patches) | {"rope": rope}


class BeitBlocks(Blocks):
    """Each block adds a bias for every pair of positions, and so needs all the patches."""

    def stem(self, pixels: Tensor) -> Tensor:
        model = self.model
        patches = model.patch_embed(pixels)
        tokens = torch.cat([model.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1)
        return tokens if model.pos_embed is None else tokens + model.pos_embed

    def arguments(self, patches: Tensor | None) -> dict[str, Tensor | None]:
        return {"shared_rel_pos_bias": None if self.model.rel_pos_bias is None else self.model.rel_pos_bias()}


class SwinBlocks(Blocks):
    """Its maps are [batch, height, width, channels]."""

    list_name = "layers"

    def stem(self, pixels: Tensor) -> Tensor:
        return self.model.patch_embed(pixels)

    def as_tokens(self, output: Tensor) -> Tensor:
        return output.flatten(1, 2)

    def from_tokens(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(1, required_grid(tokens.shape[1], self.size))


class ConvolutionBlocks(Blocks):
    """Its maps are [batch, channels, height, width]."""

    def as_tokens(self, output: Tensor) -> Tensor:
        return output.permute(0, 2, 3, 1).flatten(1, 2)

    def from_tokens(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(1, required_grid(tokens.shape[1], self.size)).permute(0, 3, 1, 2)


class ConvNextBlocks(ConvolutionBlocks):
    list_name = "stages"

    def stem(self, pixels: Tensor) -> Tensor:
        return self.model.stem(pixels)

    def end(self, output: Tensor) -> Tensor:
        return self.model.norm_pre(output)


class ResNetBlocks(ConvolutionBlocks):
    NAMES = ("layer1", "layer2", "layer3", "layer4")

    def modules(self) -> list[nn.Module]:
        stages = [getattr(self.model, name) for name in self.NAMES]
        return [stage for stage in stages if len(stage)]

    def keep(self, kept: slice) -> None:
        stages = self.modules()[kept]
        for name in self.NAMES:
            if getattr(self.model, name) not in stages:
                setattr(self.model, name, nn.Sequential())

    def stem(self, pixels: Tensor) -> Tensor:
        model = self.model
        return model.maxpool(model.act1(model.bn1(model.conv1(pixels))))

    def end(self, output: Tensor) -> Tensor:
        return output


# By forward pass, since a subclass fits only if it keeps the one that the view repeats.
VIEWS: dict[Any, type[Blocks]] = {
    VisionTransformer.forward_features: VitBlocks,
    Eva.forward_features: EvaBlocks,
    Beit.forward_features: BeitBlocks,
    SwinTransformer.forward_features: SwinBlocks,
    ConvNeXt.forward_features: ConvNextBlocks,
    ResNet.forward_features: ResNetBlocks,
}


def find_blocks(model: Any, size: Size) -> Blocks | None:
    """View a model that takes images of this size as blocks, or return None for other architectures."""
    model = getattr(model, "vit", model)  # prompts wrap the model
    if getattr(model, "rope_mixed", False):  # each block has rotations of its own
        return None
    view = VIEWS.get(getattr(type(model), "forward_features", None))
    return view(model, size) if view else None
