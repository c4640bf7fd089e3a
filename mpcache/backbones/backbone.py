"""One interface to every architecture."""

from collections.abc import Collection
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mpcache.backbones.blocks import Blocks, blocks_of
from mpcache.backbones.training_mode import remove_drop_path, set_training
from mpcache.backbones.transformers_library import LibraryModel
from mpcache.block_features import block_features
from mpcache.errors import MpcacheError
from mpcache.features import Features
from mpcache.sizes import grid_of, required_grid, size_text
from mpcache.specs import BackboneSpec, BlockShape, FeatureShape

MAX_UNDECLARED_PREFIX_TOKENS = 5


class Backbone(nn.Module):
    """Wraps a model to turn uint8 images [batch, height, width, 3] into Features."""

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
        if isinstance(self.model, LibraryModel):
            summary, tokens = self.model.summary_and_tokens(self._normalised(images))
            return Features(summary, self._pooled(tokens))
        return self._features(self.model.forward_features(self._normalised(images)))

    @property
    def blocks(self) -> Blocks:
        found = blocks_of(self.model, self.spec.preprocessing.crop)
        if found is None:
            raise MpcacheError(
                f"{self.spec.name} cannot be split into blocks. Use timm's ViT, EVA-02, BEiT, Swin, ConvNeXt "
                "or ResNet."
            )
        return found

    def block_outputs(self, images: Tensor, numbers: Collection[int]) -> dict[int, Tensor]:
        """Run as far as the last of these blocks, counted from 1, and return their outputs as tokens."""
        blocks, outputs = self.blocks, {}
        values = blocks.stem(self._normalised(images))
        for number, layer in enumerate(blocks.layers()[: max(numbers)], 1):
            values = layer(values)
            if number in numbers:
                outputs[number] = blocks.as_tokens(values)
        return outputs

    def summaries(self, images: Tensor, block: int | None) -> Tensor:
        """Return the summaries of a block's output or, without one, the backbone's own."""
        if block is None:
            return self(images).summary
        return block_features(self.block_outputs(images, [block])[block], self.blocks.prefix).summary

    def forward_from(self, tokens: Tensor, block: int, patches: Tensor | None = None) -> Features:
        """Run the blocks after `block` on its output. `patches` [batch, kept] are those of a sample."""
        blocks = self.blocks
        values = blocks.from_tokens(tokens)
        recomputes = getattr(blocks.model, "grad_checkpointing", False) and torch.is_grad_enabled()
        for layer in blocks.layers(patches)[block:]:
            values = checkpoint(layer, values, use_reentrant=False) if recomputes else layer(values)
        return self._features(blocks.end(values))

    def measure_blocks(self, numbers: Collection[int]) -> tuple[BlockShape, ...]:
        """Return the shapes of these blocks' outputs, in ascending order."""
        with torch.no_grad():
            outputs = self.block_outputs(self._blank_image(), numbers) if numbers else {}
        return tuple(
            BlockShape(
                number=number,
                prefix=self.blocks.prefix,
                tokens=output.shape[1] - self.blocks.prefix,
                width=output.shape[2],
            )
            for number, output in outputs.items()
        )

    @torch.no_grad()
    def overflows_float16(self, numbers: Collection[int]) -> bool:
        """Try these blocks on a blank image. The largest values of a block hardly depend on the image."""
        outputs = self.block_outputs(self._blank_image(), numbers).values()
        return any(output.half().isinf().any() for output in outputs)

    def measure(self) -> FeatureShape:
        size = size_text(self.spec.preprocessing.crop)
        try:
            with torch.no_grad():
                summary, tokens = self(self._blank_image())
        except (AssertionError, RuntimeError, ValueError) as error:
            raise MpcacheError(
                f"{self.spec.name} cannot run on images of {size} pixels: {error}. Try another --img-size."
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

    def _blank_image(self) -> Tensor:
        return torch.zeros(1, *self.spec.preprocessing.shape, dtype=torch.uint8, device=self.mean.device)

    def _patch_tokens(self, output: Tensor | list[Tensor]) -> Tensor:
        if not isinstance(output, Tensor):  # one map for each branch or stage
            output = output[-1]
        if output.ndim == 4:
            channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
            return output.flatten(1, 2) if channels_last else output.flatten(2).transpose(1, 2)
        prefix = getattr(self.model, "num_prefix_tokens", None)
        if prefix is None:  # whatever exceeds a grid is not a patch
            counts, size = range(MAX_UNDECLARED_PREFIX_TOKENS + 1), self.spec.preprocessing.crop
            prefix = next((count for count in counts if grid_of(output.shape[1] - count, size)), None)
            if prefix is None:
                return output.transpose(1, 2)  # the output was [batch, width, tokens]
        return output[:, prefix:]

    def _pooled(self, tokens: Tensor) -> Tensor:
        if self.spec.pool == 1:
            return tokens
        grid = required_grid(tokens.shape[1], self.spec.preprocessing.crop)
        window = [min(self.spec.pool, side) for side in grid]
        # Windows at the edge average the tokens that they have.
        maps = tokens.transpose(1, 2).unflatten(2, grid)
        pooled = F.avg_pool2d(maps, window, ceil_mode=True, count_include_pad=False)
        return pooled.flatten(2).transpose(1, 2)
