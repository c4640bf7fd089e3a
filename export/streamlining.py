"""Rewriting a model, with the same outputs, so that ONNX Runtime runs it faster.

The graph keeps to standard operators, so every provider can run it. The runtime's own attention operator is
no faster than this on a CPU. Some pieces are written directly in those operators, and PyTorch traces each as
one operation. That halves the time of an export, which grows with their number.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import timm.layers
import torch
from onnxscript import ir, opset18
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone

op: Any = opset18  # its annotations describe scripts, not the values that tracing passes
TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def _gelu(values: Any) -> Any:
    """GELU in the order of operations that ONNX Runtime recognises and fuses. PyTorch exports another."""
    root, one, half = (op.Constant(value=ir.tensor(n, dtype=values.dtype)) for n in (math.sqrt(2), 1.0, 0.5))
    return op.Mul(op.Mul(values, op.Add(op.Erf(op.Div(values, root)), one)), half)


def _attention(tokens: Any, query: Any, query_bias: Any, key: Any, value: Any, heads: int) -> Any:
    """Self-attention up to its output projection. The weights are [inputs, outputs], and hold the scale."""

    def by_head(values: Any, *order: int) -> Any:
        return op.Transpose(op.Reshape(values, op.Constant(value_ints=[0, 0, heads, -1])), perm=order)

    queries = by_head(op.Add(op.MatMul(tokens, query), query_bias), 0, 2, 1, 3)
    weights = op.Softmax(op.MatMul(queries, by_head(op.MatMul(tokens, key), 0, 2, 3, 1)), axis=-1)
    mixed = op.MatMul(weights, by_head(op.MatMul(tokens, value), 0, 2, 1, 3))
    return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), op.Constant(value_ints=[0, 0, -1]))


def _as_maps(tokens: Any) -> Any:
    return op.Transpose(op.Unsqueeze(tokens, op.Constant(value_ints=[1])), perm=[0, 3, 1, 2])


def _as_tokens(maps: Any) -> Any:
    return op.Squeeze(op.Transpose(maps, perm=[0, 2, 3, 1]), op.Constant(value_ints=[1]))


def _convolved_attention(
    tokens: Any, query: Any, query_bias: Any, key: Any, value: Any, output: Any, output_bias: Any, heads: int
) -> Any:
    """Self-attention with its four projections as 1 by 1 convolutions."""
    maps = _as_maps(tokens)
    width = query.shape[0]
    queries, keys, values = (
        op.Reshape(op.Conv(maps, *kernel), op.Constant(value_ints=[0, heads, width // heads, -1]))
        for kernel in ((query, query_bias), (key,), (value,))
    )
    weights = op.Softmax(op.MatMul(op.Transpose(queries, perm=[0, 1, 3, 2]), keys), axis=-1)
    mixed = op.MatMul(values, op.Transpose(weights, perm=[0, 1, 3, 2]))
    maps = op.Reshape(mixed, op.Constant(value_ints=[0, width, 1, -1]))
    return _as_tokens(op.Conv(maps, output, output_bias))


def _convolved_mlp(tokens: Any, first: Any, first_bias: Any, second: Any, second_bias: Any) -> Any:
    return _as_tokens(op.Conv(_gelu(op.Conv(_as_maps(tokens), first, first_bias)), second, second_bias))


def _traceable(translation: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """Declare an operation whose result has the shape of its first argument. It can only be traced."""
    name = translation.__name__.lstrip("_")
    parameters = inspect.signature(translation).parameters.values()
    arguments = ", ".join(f"{'int' if p.annotation is int else 'Tensor'} {p.name}" for p in parameters)
    torch.library.define(f"mpcache::{name}", f"({arguments}) -> Tensor")
    torch.library.register_fake(f"mpcache::{name}", lambda first, *_: first.new_empty(first.shape))
    operation = getattr(torch.ops.mpcache, name).default
    TRANSLATIONS[operation] = translation
    return operation


gelu = _traceable(_gelu)
split_attention = _traceable(_attention)
convolved_attention = _traceable(_convolved_attention)
convolved_mlp = _traceable(_convolved_mlp)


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
    if _is_plain_attention(block.attn):
        block.ls1 = _folded_scale(block.ls1, block.attn.proj)
        block.attn = _SplitAttention(block.attn, with_convolutions)
    mlp = block.mlp
    if type(mlp) is timm.layers.Mlp and type(mlp.fc2) is nn.Linear:
        block.ls2 = _folded_scale(block.ls2, mlp.fc2)
        is_plain = _is_exact_gelu(mlp.act) and type(mlp.norm) is nn.Identity
        if with_convolutions and is_plain and _are_biased_linears(mlp.fc1, mlp.fc2):
            block.mlp = _ConvolutionalMlp(mlp)


def _are_biased_linears(*layers: nn.Module) -> bool:
    return all(type(layer) is nn.Linear and layer.bias is not None for layer in layers)


def _is_exact_gelu(module: nn.Module) -> bool:
    return type(module) in (nn.GELU, timm.layers.GELU) and getattr(module, "approximate", "none") == "none"


def _is_plain_attention(attention: Any) -> bool:
    others = (type(layer) for name, layer in attention.named_children() if name not in ("qkv", "proj"))
    return (
        type(attention) is timm.layers.Attention
        and _are_biased_linears(attention.qkv, attention.proj)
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


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def _kernel(weight: Tensor) -> Tensor:
    return weight[:, :, None, None].clone()


class _FusableGelu(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return gelu(values)


class _ConvolutionalMlp(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.first = _frozen(_kernel(mlp.fc1.weight))
        self.second = _frozen(_kernel(mlp.fc2.weight))
        self.first_bias = mlp.fc1.bias
        self.second_bias = mlp.fc2.bias

    def forward(self, tokens: Tensor) -> Tensor:
        return convolved_mlp(tokens, self.first, self.first_bias, self.second, self.second_bias)


class _SplitAttention(nn.Module):
    """Attention with three projections, which saves cutting up a joint one.

    The queries' weights take the scale. The keys' bias goes, since softmax ignores it. The values' bias
    moves to the output, since attention weights sum to one.
    """

    def __init__(self, attention: Any, with_convolutions: bool) -> None:
        super().__init__()
        self.heads = attention.num_heads
        self.proj = attention.proj
        self.output = _frozen(_kernel(self.proj.weight)) if with_convolutions else None
        query, key, value = (
            _kernel(weight) if with_convolutions else weight.T.contiguous()
            for weight in attention.qkv.weight.chunk(3)
        )
        query_bias, _, value_bias = attention.qkv.bias.chunk(3)
        self.query = _frozen(query * attention.scale)
        self.query_bias = _frozen(query_bias * attention.scale)
        self.key = _frozen(key)
        self.value = _frozen(value)
        self.proj.bias.copy_(self.proj(value_bias))

    def forward(self, tokens: Tensor, **no_mask: object) -> Tensor:
        weights = (self.query, self.query_bias, self.key, self.value)
        if self.output is not None:
            return convolved_attention(tokens, *weights, self.output, self.proj.bias, self.heads)
        return self.proj(split_attention(tokens, *weights, self.heads))
