from torch import Tensor, nn


class PerToken(nn.Linear):
    """A linear layer over the channels, whether they are the first axis of a map or the last."""

    def __init__(self, inputs: int, outputs: int, channels_first: bool, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.channels_first = channels_first

    def forward(self, input: Tensor) -> Tensor:
        if self.channels_first:
            return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return super().forward(input)

    def zeroed(self) -> "PerToken":
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        return self
