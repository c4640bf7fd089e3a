"""One interface to every architecture."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.backbones.blocks import Blocks, blocks_of, run_layers
from mpcache.backbones.training_mode import remove_drop_path, set_training
from mpcache.errors import MpcacheError
from mpcache.features import Features
from mpcache.specs import BackboneSpec, FeatureShape

MAX_UNDECLARED_PREFIX_TOKENS = 5


class Backbone(nn.Module):
    """Wraps a timm model to turn uint8 images [batch, height, width, 3] into Features."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, spec: BackboneSpec) -> None:
        super().__init__()
        self.model: Any = model
        self.spec = spec
        for name in ("mean", "std"):
            values = torch.tensor(getattr(spec.preprocessing, name), dtype=torch.float64) * 255
            self.register_buffer(name, values.float(), persistent=False)
        remove_drop_path(model)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        set_training(self, mode)
        return self

    def forward(self, images: Tensor) -> Features:
        return self._features(self.model.forward_features(self._normalised(images)))

    def forward_to(self, images: Tensor, block: int) -> Tensor:
        """Run up to `block` (counted from 1). The output has the model's layout and any prefix tokens."""
        stem, blocks, _ = self._blocks_around(block)
        return run_layers(stem + blocks[:block], self._normalised(images))

    def forward_from(self, output: Tensor, block: int) -> Features:
        """Run the rest of the model on the `output` that `forward_to` gave for the same `block`."""
        _, blocks, end = self._blocks_around(block)
        return self._features(run_layers(blocks[block:] + end, output))

    def measure(self) -> FeatureShape:
        side = self.spec.preprocessing.crop
        try:
            with torch.no_grad():
                summary, tokens = self(
                    torch.zeros(1, side, side, 3, dtype=torch.uint8, device=self.mean.device)
                )
        except (AssertionError, RuntimeError, ValueError) as error:
            raise MpcacheError(
                f"{self.spec.name} cannot run on images of {side} pixels: {error}. Try another --img-size."
            ) from None
        return FeatureShape(
            summary_width=summary.shape[1], tokens=tokens.shape[1], token_width=tokens.shape[2]
        )

    def _normalised(self, images: Tensor) -> Tensor:
        # Permuting leaves the pixels channels-last in memory, the layout in which convolutions are fastest.
        return ((images.to(self.mean.dtype) - self.mean) / self.std).permute(0, 3, 1, 2)

    def _features(self, output: Tensor) -> Features:
        summary = self.model.forward_head(output, pre_logits=True)
        return Features(summary.flatten(1), self._pooled(self._patch_tokens(output)))

    def _blocks_around(self, block: int) -> Blocks:
        found = blocks_of(self.model)
        if found is None:
            raise MpcacheError(f"{self.spec.name} cannot be split. Use a ViT, Swin, ConvNeXt or ResNet.")
        if not 1 <= block <= len(found.blocks):
            raise MpcacheError(
                f"{self.spec.name} has the blocks 1 to {len(found.blocks)}, and no block {block}."
            )
        return found

    def _patch_tokens(self, output: Tensor | list[Tensor]) -> Tensor:
        if not isinstance(output, Tensor):  # one map for each branch or stage
            output = output[-1]
        if output.ndim == 4:
            channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
            return output.flatten(1, 2) if channels_last else output.flatten(2).transpose(1, 2)
        prefix = getattr(self.model, "num_prefix_tokens", None)
        if prefix is None:  # images are square, so whatever exceeds a square number is not a patch
            prefix = output.shape[1] - math.isqrt(output.shape[1]) ** 2
            if prefix > MAX_UNDECLARED_PREFIX_TOKENS:
                return output.transpose(1, 2)  # the output was [batch, width, tokens]
        return output[:, prefix:]

    def _pooled(self, tokens: Tensor) -> Tensor:
        if self.spec.pool == 1:
            return tokens
        side = math.isqrt(tokens.shape[1])
        if side * side != tokens.shape[1]:
            raise MpcacheError(
                f"--pool needs a square grid of tokens; {self.spec.name} has {tokens.shape[1]}."
            )
        grid = tokens.transpose(1, 2).unflatten(2, (side, side))
        # Windows at the edge average the tokens that they have.
        pooled = F.avg_pool2d(grid, min(self.spec.pool, side), ceil_mode=True, count_include_pad=False)
        return pooled.flatten(2).transpose(1, 2)
