"""One interface to every architecture, whole or in part."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mpcache.backbones.blocks import Blocks, find_blocks
from mpcache.backbones.transformers_library import LibraryModel
from mpcache.errors import MpcacheError
from mpcache.features import BlockOutput, Features, block_features, joined_tokens
from mpcache.runtime.devices import fits_float16
from mpcache.specs import BackboneSpec, BlockShape, FeatureShape, find_grid, required_grid, size_text

DROP_PATH_SLOTS = ("drop_path", "drop_path1", "drop_path2")
MAX_UNDECLARED_PREFIX_TOKENS = 5


class TuningDropout(nn.Dropout):
    """Dropout that a tuning adds. Unlike the backbone's own dropout, it is active in training."""


def remove_drop_path(model: nn.Module) -> None:
    """Set every DropPath rate to 0. timm gives some models, such as Swin, a nonzero default."""
    for module in model.modules():
        if isinstance(module, DropPath):
            module.drop_prob = 0.0


def add_drop_path(model: nn.Module, rate: float, name: str) -> None:
    """Add stochastic depth, with rates that rise evenly from 0 in the first block to `rate` in the last."""
    blocks = [module for module in model.modules() if any(hasattr(module, s) for s in DROP_PATH_SLOTS)]
    if not blocks:
        raise MpcacheError(f"{name} has no residual branches to drop. Leave out --drop-path.")
    for depth, block in enumerate(blocks):
        fraction = depth / (len(blocks) - 1) if len(blocks) > 1 else 1
        for slot in DROP_PATH_SLOTS:
            if hasattr(block, slot):
                setattr(block, slot, DropPath(rate * fraction).eval())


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
        for module in self.modules():
            module.training = mode and isinstance(module, DropPath | TuningDropout)
        return self

    def forward(self, images: Tensor) -> Features:
        if isinstance(self.model, LibraryModel):
            summary, tokens = self.model.summary_and_tokens(self._normalised(images))
            return Features(summary, self._pooled(tokens))
        return self._features(self.model.forward_features(self._normalised(images)))

    @property
    def blocks(self) -> Blocks:
        found = find_blocks(self.model, self.spec.preprocessing.crop)
        if found is None:
            raise MpcacheError(
                f"{self.spec.name} cannot be split into blocks. Use timm's ViT, EVA-02, BEiT, Swin, ConvNeXt "
                "or ResNet."
            )
        return found

    def block_outputs(self, images: Tensor, numbers: Collection[int]) -> dict[int, Tensor]:
        """Run as far as the last of these blocks, counted from 1, and return their outputs as tokens."""
        blocks = self.blocks
        outputs = {}
        values = blocks.stem(self._normalised(images))
        for number, layer in enumerate(blocks.layers()[: max(numbers)], 1):
            values = layer(values)
            if number in numbers:
                outputs[number] = blocks.as_tokens(values)
        return outputs

    def features_of_blocks(self, images: Tensor, numbers: Sequence[int]) -> list[Features]:
        """Return the Features of these blocks or, without any, the backbone's own."""
        if not numbers:
            return [self(images)]
        return [self.block_features(*pair) for pair in self.block_outputs(images, numbers).items()]

    def block_features(self, number: int, output: Tensor) -> Features:
        """What a head reads of a block's output."""
        is_last = number == len(self.blocks)
        return self.forward_from(output, number) if is_last else block_features(output, self.blocks.prefix)

    def forward_from(self, tokens: Tensor, block: int, patches: Tensor | None = None) -> Features:
        """Run the blocks after `block` on its output. `patches` [batch, kept] are those of a sample."""
        blocks = self.blocks
        values = blocks.from_tokens(tokens)
        recomputes = getattr(blocks.model, "grad_checkpointing", False) and torch.is_grad_enabled()
        for layer in blocks.layers(patches)[block:]:
            values = checkpoint(layer, values, use_reentrant=False) if recomputes else layer(values)
        return self._features(blocks.end(values))

    @torch.no_grad()
    def measure_blocks(self, numbers: Collection[int]) -> tuple[BlockShape, ...]:
        """Return the shapes of these blocks' outputs, in ascending order."""
        if not numbers:
            return ()
        prefix = self.blocks.prefix
        return tuple(
            BlockShape(number=number, prefix=prefix, tokens=output.shape[1] - prefix, width=output.shape[2])
            for number, output in self.block_outputs(self._blank_image(), numbers).items()
        )

    @torch.no_grad()
    def overflows_float16(self, numbers: Collection[int]) -> bool:
        """Try these blocks on a blank image. The largest values of a block hardly depend on the image."""
        outputs = self.block_outputs(self._blank_image(), numbers).values()
        return any(output.half().isinf().any() for output in outputs)

    def fits_float16(self) -> bool:
        """Whether it can compute in float16, judging by a blank image and by one of black and white noise."""
        blank = self._blank_image()
        noise = 255 * torch.randint(2, blank.shape, generator=torch.Generator().manual_seed(0))
        return fits_float16(self, torch.cat([blank, noise.to(blank)]))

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
            counts = range(MAX_UNDECLARED_PREFIX_TOKENS + 1)
            size = self.spec.preprocessing.crop
            prefix = next((count for count in counts if find_grid(output.shape[1] - count, size)), None)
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


class MiddleBlocks(nn.Module):
    """Turns images into the Features of some blocks, with `tokens` tokens. Later blocks never run.

    A blend also reads a `tuned` copy of the blocks after `from_block`, whose Features come last.
    """

    def __init__(
        self,
        backbone: Backbone,
        numbers: Sequence[int],
        tokens: int,
        tuned: Backbone | None = None,
        from_block: int | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.numbers = numbers
        self.tokens = tokens
        self.tuned = tuned
        self.from_block = from_block

    def forward(self, inputs: Tensor | tuple[Features, BlockOutput]) -> Features:
        """Take images or, from a cache, the frozen Features and the output that the tuning starts from."""
        if isinstance(inputs, Tensor):
            outputs = self.backbone.block_outputs(inputs, [*self.numbers, self.from_block or 1])
            parts = [self.backbone.block_features(number, outputs[number]) for number in self.numbers]
            start = outputs[self.from_block or 1]
        else:
            parts = [inputs[0]]
            start = inputs[1].tokens
        if self.tuned:
            parts.append(self.tuned.forward_from(start, 0))
        summaries, tokens = zip(*(part.in_float32() for part in parts), strict=True)
        size = self.backbone.spec.preprocessing.crop
        return Features(torch.cat(summaries, dim=1), joined_tokens(tokens, self.tokens, size))


class CutBackbone(nn.Module):
    """A backbone in two halves, so that a tuning of `later` leaves the blocks up to `block` frozen.

    `later` is the given backbone itself, less those blocks. Its stem is still there, but never runs.
    """

    def __init__(self, backbone: Backbone, block: int) -> None:
        super().__init__()
        require_later_blocks(backbone, block)
        self.first = copy.deepcopy(backbone)
        self.later = backbone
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
    depth = len(backbone.blocks)
    if block >= depth:
        raise MpcacheError(
            f"--from-block {block} leaves nothing to tune: the last block of {backbone.spec.name} is {depth}."
        )
