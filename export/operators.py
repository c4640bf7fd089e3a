"""Pieces of a model that are written directly in ONNX's standard operators.

PyTorch traces each piece as one operation. That halves the time of an export, which grows with their number.
"""

import inspect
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


def _as_maps(tokens: Any) -> Any:
    return op.Transpose(op.Unsqueeze(tokens, op.Constant(value_ints=[1])), perm=[0, 3, 1, 2])


def _as_tokens(maps: Any) -> Any:
    return op.Squeeze(op.Transpose(maps, perm=[0, 2, 3, 1]), op.Constant(value_ints=[1]))


def _convolved_attention(
    tokens: Any, query: Any, query_bias: Any, key: Any, value: Any, output: Any, output_bias: Any, heads: int
) -> Any:
    """Self-attention with its four projections as 1 by 1 convolutions."""
    maps, width = _as_maps(tokens), query.shape[0]
    queries, keys, values = (
        op.Reshape(op.Conv(maps, *weights), op.Constant(value_ints=[0, heads, width // heads, -1]))
        for weights in ((query, query_bias), (key,), (value,))
    )
    shares = op.Softmax(op.MatMul(op.Transpose(queries, perm=[0, 1, 3, 2]), keys), axis=-1)
    mixed = op.MatMul(values, op.Transpose(shares, perm=[0, 1, 3, 2]))
    return _as_tokens(
        op.Conv(op.Reshape(mixed, op.Constant(value_ints=[0, width, 1, -1])), output, output_bias)
    )


def _convolved_mlp(tokens: Any, first: Any, first_bias: Any, second: Any, second_bias: Any) -> Any:
    return _as_tokens(op.Conv(_gelu(op.Conv(_as_maps(tokens), first, first_bias)), second, second_bias))


def _traceable(translation: Callable[..., Any]) -> Callable[..., torch.Tensor]:
    """Declare an operation whose result has the shape of its first argument. It can only be traced."""
    name, parameters = translation.__name__.lstrip("_"), inspect.signature(translation).parameters.values()
    arguments = ", ".join(f"{'int' if one.annotation is int else 'Tensor'} {one.name}" for one in parameters)
    torch.library.define(f"mpcache::{name}", f"({arguments}) -> Tensor")
    torch.library.register_fake(f"mpcache::{name}", lambda first, *_: first.new_empty(first.shape))
    TRANSLATIONS[operation := getattr(torch.ops.mpcache, name).default] = translation
    return operation


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
gelu, attention = _traceable(_gelu), _traceable(_attention)
convolved_attention, convolved_mlp = _traceable(_convolved_attention), _traceable(_convolved_mlp)
