from typing import Any, NamedTuple

from torch import Tensor


class Features(NamedTuple):
    """What every backbone gives and every head reads."""

    summary: Tensor  # [batch, summary width]: what the model's own classifier reads
    tokens: Tensor  # [batch, tokens, token width]: patch tokens only, row by row

    def in_float32(self) -> "Features":
        return Features(self.summary.float(), self.tokens.float())


class BlockOutput(NamedTuple):
    """A middle block's output, from which the later blocks go on."""

    tokens: Tensor  # [batch, tokens, width]: any class and register tokens, and then the patches
    patches: Tensor  # [batch, kept]: which patches these are; [batch, 0] if they are all there


class Batch(NamedTuple):
    inputs: Any  # Features; for a model that holds its backbone, images or a BlockOutput
    targets: Tensor  # [batch] class indices, or [batch, outputs]

    def parts(self, count: int) -> list["Batch"]:
        if count == 1:
            return [self]
        if isinstance(self.inputs, Features | BlockOutput):
            inputs = list(map(type(self.inputs), *(values.tensor_split(count) for values in self.inputs)))
        else:
            inputs = self.inputs.tensor_split(count)
        return list(map(Batch, inputs, self.targets.tensor_split(count)))
