"""Rewriting a model, with the same outputs, so that ONNX Runtime runs it faster.

The graph keeps to standard operators, so every provider can run it. The runtime's own attention operator is
no faster than this on a CPU.
"""

from typing import Any

import timm.layers
import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.export import graph


@torch.no_grad()
def streamline(model: nn.Module, with_convolutions: bool) -> None:
    """Rewrite the model in place, for export only. Parts that a tuning has changed stay as they are.

    In float32 on a CPU, the runtime's convolutions are faster than its matrix products.
    """
    for module in list(model.modules()):
        if isinstance(module, Backbone) and type(module.model) is VisionTransformer:
            for block in module.model.blocks:
                if type(block) is Block:
                    _streamline_block(block, with_convolutions)
    for name in [name for name, module in model.named_modules() if _is_exact_gelu(module)]:
        model.set_submodule(name, _FusableGelu())


def _streamline_block(block: Any, with_convolutions: bool) -> None:
    if _is_plain(block.attn):
        block.ls1 = _folded_scale(block.ls1, block.attn.proj)
        block.attn = _SplitAttention(block.attn, with_convolutions)
    if type(block.mlp) is timm.layers.Mlp and type(block.mlp.fc2) is nn.Linear:
        block.ls2 = _folded_scale(block.ls2, block.mlp.fc2)
        if with_convolutions and _is_plain_mlp(block.mlp):
            block.mlp = _ConvolutionalMlp(block.mlp)


def _is_plain_mlp(mlp: Any) -> bool:
    has_biases = all(type(layer) is nn.Linear and layer.bias is not None for layer in (mlp.fc1, mlp.fc2))
    return has_biases and _is_exact_gelu(mlp.act) and type(mlp.norm) is nn.Identity


def _is_exact_gelu(module: nn.Module) -> bool:
    return type(module) in (nn.GELU, timm.layers.GELU) and getattr(module, "approximate", "none") == "none"


def _is_plain(attention: Any) -> bool:
    others = (type(layer) for name, layer in attention.named_children() if name not in ("qkv", "proj"))
    return (
        type(attention) is timm.layers.Attention
        and all(
            type(layer) is nn.Linear and layer.bias is not None for layer in (attention.qkv, attention.proj)
        )
        and attention.proj.in_features == attention.qkv.in_features
        and set(others) <= {nn.Identity, nn.Dropout}
    )


def _folded_scale(scale: nn.Module, layer: nn.Linear) -> nn.Module:
    """Move a LayerScale into the layer before it, and return what takes its place."""
    if type(scale) is not timm.layers.LayerScale:
        return scale
    layer.weight.mul_(scale.gamma[:, None])
    if layer.bias is not None:
        layer.bias.mul_(scale.gamma)
    return nn.Identity()


def _kernel(weight: Tensor) -> Tensor:
    return weight[:, :, None, None].clone()


class _FusableGelu(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return graph.gelu(values)


class _ConvolutionalMlp(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Parameter(_kernel(layer.weight), requires_grad=False) for layer in (mlp.fc1, mlp.fc2)
        )
        self.first_bias = mlp.fc1.bias
        self.second_bias = mlp.fc2.bias

    def forward(self, tokens: Tensor) -> Tensor:
        return graph.convolved_mlp(tokens, self.first, self.first_bias, self.second, self.second_bias)


class _SplitAttention(nn.Module):
    """Attention with three projections, which saves cutting up a joint one.

    The queries' weights take the scale. The keys' bias goes, since softmax ignores it. The values' bias
    moves to the output, since attention weights sum to one.
    """

    def __init__(self, attention: Any, with_convolutions: bool) -> None:
        super().__init__()
        self.heads = attention.num_heads
        self.proj = attention.proj
        self.output = (
            nn.Parameter(_kernel(self.proj.weight), requires_grad=False) if with_convolutions else None
        )
        query, key, value = (
            _kernel(weight) if with_convolutions else weight.T.contiguous()
            for weight in attention.qkv.weight.chunk(3)
        )
        query_bias, _, value_bias = attention.qkv.bias.chunk(3)
        self.query, self.query_bias, self.key, self.value = (
            nn.Parameter(values, requires_grad=False)
            for values in (query * attention.scale, query_bias * attention.scale, key, value)
        )
        self.proj.bias.copy_(self.proj(value_bias))

    def forward(self, tokens: Tensor, **no_mask: object) -> Tensor:
        weights = (self.query, self.query_bias, self.key, self.value)
        if self.output is not None:
            return graph.convolved_attention(tokens, *weights, self.output, self.proj.bias, self.heads)
        return self.proj(graph.attention(tokens, *weights, self.heads))
