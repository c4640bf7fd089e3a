"""Pieces of a model that are written directly in ONNX's standard operators.

PyTorch traces each piece as one operation. That halves the time of an export, which grows with their number.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir, opset18

op: Any = opset18  # its annotations describe scripts, not the values that tracing passes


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


def _mlp(tokens: Any, first: Any, first_bias: Any, second: Any, second_bias: Any) -> Any:
    """A transformer's MLP as two 1 by 1 convolutions."""
    axis = op.Constant(value_ints=[1])
    maps = op.Transpose(op.Unsqueeze(tokens, axis), perm=[0, 3, 1, 2])
    maps = op.Conv(_gelu(op.Conv(maps, first, first_bias)), second, second_bias)
    return op.Squeeze(op.Transpose(maps, perm=[0, 2, 3, 1]), axis)


def _traceable(name: str, arguments: str) -> Callable[..., torch.Tensor]:
    """Declare an operation whose result has the shape of its first argument. It can only be traced."""
    torch.library.define(f"mpcache::{name}", f"({arguments}) -> Tensor")
    torch.library.register_fake(f"mpcache::{name}", lambda first, *_: first.new_empty(first.shape))
    return getattr(torch.ops.mpcache, name).default


gelu = _traceable("gelu", "Tensor values")
attention = _traceable(
    "attention", "Tensor tokens, Tensor query, Tensor query_bias, Tensor key, Tensor value, int heads"
)
mlp = _traceable("mlp", "Tensor tokens, Tensor first, Tensor first_bias, Tensor second, Tensor second_bias")
TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {gelu: _gelu, attention: _attention, mlp: _mlp}
