"""Rewriting the attention of EVA-02 and BEiT as a ViT has it, with the same outputs, so that tunings fit.

These models bypass their `qkv` layer to leave out the keys' bias, or have three layers in its place.
"""

from typing import Any

import torch
from torch import Tensor, nn


def join_projections(model: Any) -> None:
    """Give each attention one `qkv` layer that holds its biases and is called as a module."""
    for block in model.blocks:
        attention = block.attn
        if attention.qkv is None:
            layers = [attention.q_proj, attention.k_proj, attention.v_proj]
            biases = [
                layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
                for layer in layers
            ]
            attention.qkv = _frozen_linear(torch.cat([layer.weight for layer in layers]), torch.cat(biases))
            attention.q_proj = attention.k_proj = attention.v_proj = None
        elif attention.q_bias is not None:
            bias = torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])
            attention.qkv = _frozen_linear(attention.qkv.weight, bias)
            attention.q_bias = attention.k_bias = attention.v_bias = None


def _frozen_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = (nn.Parameter(values, requires_grad=False) for values in (weight, bias))
    return layer
