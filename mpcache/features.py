from typing import Any, NamedTuple

from torch import Tensor


class Features(NamedTuple):
    """What every backbone gives and every head reads."""

    summary: Tensor  # [batch, summary width]: what the model's own classifier reads
    tokens: Tensor  # [batch, tokens, token width]: patch tokens only, row by row

    def in_float32(self) -> "Features":
        return Features(self.summary.float(), self.tokens.float())


class Batch(NamedTuple):
    inputs: Any  # Features, or images for a model that holds its backbone
    targets: Tensor  # [batch] class indices, or [batch, outputs]

    def parts(self, count: int) -> list["Batch"]:
        if count == 1:
            return [self]
        if isinstance(self.inputs, Features):
            inputs = list(map(Features, *(values.tensor_split(count) for values in self.inputs)))
        else:
            inputs = self.inputs.tensor_split(count)
        return list(map(Batch, inputs, self.targets.tensor_split(count)))
