"""MP's 3 by 3 convolution of stride 2, with a faster backward pass on the CPU.

With so few channels, the library's gradient for the input takes six times as long as the forward pass.
But the four pixels of each 2 by 2 cell of that gradient depend on just a 2 by 2 patch of the output's
gradient, so all of it is one small matrix product and an interleave.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight


class StridedConv(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, kernel_size=3, stride=2, bias=False)

    @staticmethod
    def output_side(side: int) -> int:
        return (side - 1) // 2

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.device.type == "cpu":
            return _CpuConvolution.apply(input, self.weight)
        return super().forward(input)


class _CpuConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(image, weight)
        return F.conv2d(image, weight, stride=2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        image, weight = ctx.saved_tensors
        batch, channels, side, _ = image.shape
        cells = gradient.shape[2] + 1
        patches = F.pad(gradient, (1, 1, 1, 1)).unfold(2, cells, 1).unfold(3, cells, 1)
        # [out, in, patch row, cell row, patch column, cell column] → [cell pixel, patch pixel]
        taps = F.pad(weight, (0, 1, 0, 1)).view(channels, channels, 2, 2, 2, 2).flip(2, 4)
        taps = taps.permute(1, 3, 5, 0, 2, 4).reshape(1, 4 * channels, 4 * channels)
        pixels = torch.bmm(taps.expand(batch, -1, -1), patches.reshape(batch, 4 * channels, -1))
        even, odd = pixels.view(batch, channels, 2, 2, cells, cells).transpose(2, 4).unbind(3)
        of_image = torch.stack([even, odd], dim=-1).view(batch, channels, 2 * cells, -1)[:, :, :side, :side]
        return of_image, conv2d_weight(image, weight.shape, gradient, stride=2)
