"""Pieces of the graph that are written directly in ONNX's operators, or that replace PyTorch's functions.

PyTorch traces each written piece as one operation. That halves the time of an export, which grows with their
number.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from onnxscript import ir, opset18
from torch import Tensor

from mpcache.export.targets import FOR_CUDA
from mpcache.runtime.torch_state import Substitutes

HIDDEN = -1e4  # the attention bias of a masked position; float16 can hold it
SMALLEST_SCALE = 1e-4  # float16 holds this too

op: Any = opset18  # its annotations describe scripts, not the values that tracing passes
TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def _gelu(values: Any) -> Any:
    """GELU in the order that ONNX Runtime fuses and OpenCV reads. PyTorch exports another."""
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


def substitutes(target: str) -> Substitutes:
    """While this is active, PyTorch's functions are traced in the forms that suit the target."""
    functions: dict[Any, Callable[..., Tensor]] = {F.gelu: _readable_gelu, F.normalize: _scaled_normalize}
    if target == FOR_CUDA:
        functions[F.scaled_dot_product_attention] = _fused_by_head
    return Substitutes(functions)


def _readable_gelu(values: Tensor, approximate: str = "none") -> Tensor:
    return gelu(values) if approximate == "none" else F.gelu(values, approximate=approximate)


def _scaled_normalize(values: Tensor, p: float = 2, dim: int = 1, **_: object) -> Tensor:
    """Scale before squaring, so that a runtime which computes in float16 cannot overflow."""
    values = values / values.abs().amax(dim, keepdim=True).clamp_min(SMALLEST_SCALE)
    return F.normalize(values, p, dim, eps=SMALLEST_SCALE)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, scale: float, bias: Tensor | None = None
) -> Tensor:
    """ONNX Runtime's own operator, on [batch, tokens, width]. The standard one needs opset 23."""
    return torch.onnx.ops.symbolic(
        "com.microsoft::MultiHeadAttention",
        (query, key, value) if bias is None else (query, key, value, None, None, bias),
        {"num_heads": heads, "scale": scale},
        dtype=query.dtype,
        shape=(*query.shape[:2], value.shape[2]),
        version=1,
    )


def _fused_by_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    **others: Any,
) -> Tensor:
    """PyTorch's attention, on [batch, heads, tokens, width], as the fused operator if that can do it."""
    if query.ndim != 4 or any(others.values()):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, scale=scale, **others)
    _, heads, queries, width = query.shape
    bias = attn_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, HIDDEN)
    if bias is not None:  # only its first two axes may be broadcast
        bias = bias.to(query.dtype) + query.new_zeros(1, 1, queries, key.shape[2])
    query, key, value = (part.transpose(1, 2).flatten(2) for part in (query, key, value))
    attended = fused_attention(query, key, value, heads, scale or width**-0.5, bias)
    return attended.unflatten(2, (heads, -1)).transpose(1, 2)
