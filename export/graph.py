"""A backbone and a head as one ONNX graph.

Pieces of a model that are written directly in ONNX's standard operators.

PyTorch traces each piece as one operation. That halves the time of an export, which grows with their number.
"""

import copy
import inspect
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir, opset18
from torch import Tensor, nn

from mpcache.errors import MpcacheError
from mpcache.export.metadata import Metadata, external_data_path
from mpcache.features import Features
from mpcache.heads.head import CalibratedHead
from mpcache.heads.objectives import OBJECTIVES
from mpcache.metrics.novelty import Novelty
from mpcache.tasks import Task

op: Any = opset18  # its annotations describe scripts, not the values that tracing passes
TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
MAX_INLINE_BYTES = 2_000_000_000  # protobuf's limit is 2 GiB, and the graph needs room too
EXPORTER_LOGGERS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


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
    name = translation.__name__.lstrip("_")
    parameters = inspect.signature(translation).parameters.values()
    arguments = ", ".join(f"{'int' if one.annotation is int else 'Tensor'} {one.name}" for one in parameters)
    torch.library.define(f"mpcache::{name}", f"({arguments}) -> Tensor")
    torch.library.register_fake(f"mpcache::{name}", lambda first, *_: first.new_empty(first.shape))
    TRANSLATIONS[operation := getattr(torch.ops.mpcache, name).default] = translation
    return operation


gelu = _traceable(_gelu)
attention = _traceable(_attention)
convolved_attention = _traceable(_convolved_attention)
convolved_mlp = _traceable(_convolved_mlp)


class ExportedModel(nn.Module):
    """Maps images (or features, without a backbone) to float32 logits and probabilities, or to values.

    With `novelty`, that score is the last output.
    """

    def __init__(
        self, backbone: nn.Module | None, head: CalibratedHead, task: Task, novelty: Novelty | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.task = task
        self.novelty = novelty
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        features = (self.backbone(*inputs) if self.backbone else Features(*inputs)).in_float32()
        outputs = OBJECTIVES[self.task].served(self.head(features))
        return (*outputs, self.novelty(features.summary)) if self.novelty else outputs

    def in_half_precision(self) -> "ExportedModel":
        """Return a float16 copy. The head's norms and moments stay in float32, so they cannot overflow."""
        model = copy.deepcopy(self)
        if model.backbone:
            model.backbone.half()
        for parent in list(model.head.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    setattr(parent, name, _HalfLinear(child))
        return model.eval()


class FromTokenIds(nn.Module):
    """Gives a text backbone its ids and mask, which a file takes as two inputs."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, ids: Tensor, mask: Tensor) -> Features:
        return self.backbone(torch.stack([ids, mask], dim=1))


class _HalfLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear.half()

    def forward(self, values: Tensor) -> Tensor:
        return self.linear(values.half()).float()


def trace_graph(model: ExportedModel, example: dict[str, Tensor], metadata: Metadata, opset: int) -> ir.Model:
    """Return the model as a graph. `example` needs several images, or tracing can fix the batch size at 1."""
    free_axes = {0: "batch", 1: "length"} if metadata.tokenizer else {0: "batch"}
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                model,
                tuple(example.values()),
                input_names=list(example),
                output_names=metadata.output_names,
                opset_version=opset,
                dynamic_shapes=(tuple(free_axes for _ in example),),
                dynamo=True,
                custom_translation_table=TRANSLATIONS,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise MpcacheError(
            f"PyTorch cannot export {metadata.backbone.name} to ONNX at opset {opset}: {cause}. "
            "Try another --opset, or --head-only."
        ) from None
    assert program is not None
    graph = program.model.graph
    if graph.opset_imports[""] != opset:
        raise MpcacheError(f"PyTorch cannot convert the graph to opset {opset}. Use the default.")
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
    graph.metadata_props.clear()
    program.model.metadata_props.update(metadata.encode())
    return program.model


def save_graph(model: ir.Model, path: Path) -> None:
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    external_data_path(path).unlink(missing_ok=True)
    ir.save(model, path, external_data=external_data_path(path).name if size > MAX_INLINE_BYTES else None)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence the exporter's notes on PyTorch's internals. The self-check tells whether the file is right."""
    levels = {name: logging.getLogger(name).level for name in EXPORTER_LOGGERS}
    try:
        for name in levels:
            logging.getLogger(name).setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
