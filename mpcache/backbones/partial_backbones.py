"""Backbones that are used only in part: up to a middle block, or from one on."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.training_mode import remove_drop_path
from mpcache.block_features import block_features, joined_tokens
from mpcache.errors import MpcacheError
from mpcache.features import BlockOutput, Features


class MiddleBlocks(nn.Module):
    """Turns images into the Features of some blocks, with `tokens` tokens. Later blocks never run."""

    def __init__(self, backbone: Backbone, numbers: Sequence[int], tokens: int) -> None:
        super().__init__()
        self.backbone, self.numbers, self.tokens = backbone, numbers, tokens

    def forward(self, images: Tensor) -> Features:
        blocks = self.backbone.blocks
        parts = [
            self.backbone.forward_from(output, number)
            if number == len(blocks)
            else block_features(output, blocks.prefix)
            for number, output in self.backbone.block_outputs(images, self.numbers).items()
        ]
        summaries, tokens = zip(*(part.in_float32() for part in parts), strict=True)
        return Features(torch.cat(summaries, dim=1), joined_tokens(tokens, self.tokens, blocks.size))


class CutBackbone(nn.Module):
    """A backbone in two halves, so that a tuning of `later` leaves the blocks up to `block` frozen.

    `later` is the given backbone itself, less those blocks. Its stem is still there, but never runs.
    """

    def __init__(self, backbone: Backbone, block: int) -> None:
        super().__init__()
        require_later_blocks(backbone, block)
        self.first, self.later = copy.deepcopy(backbone), backbone
        self.first.blocks.keep(slice(block))
        self.later.blocks.keep(slice(block, None))
        remove_drop_path(self.first)

    def forward(self, inputs: Tensor | BlockOutput) -> Features:
        """Take images or, to skip the frozen half, its cached output."""
        tokens, patches = inputs if isinstance(inputs, BlockOutput) else self.frozen_output(inputs)
        return self.later.forward_from(tokens, 0, patches if patches.shape[1] else None)

    def frozen_output(self, images: Tensor) -> BlockOutput:
        [tokens] = self.first.block_outputs(images, [len(self.first.blocks)]).values()
        return BlockOutput(tokens, tokens[:, :0, 0].long())


def require_later_blocks(backbone: Backbone, block: int) -> None:
    if block >= (depth := len(backbone.blocks)):
        raise MpcacheError(
            f"--from-block {block} leaves nothing to tune: the last block of {backbone.spec.name} is {depth}."
        )
