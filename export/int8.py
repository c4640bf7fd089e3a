"""Rewriting an exported graph with 8-bit weights, in ONNX's standard operators.

Matrix products run in integers, with input ranges that are fixed here, so that an image's result does not
depend on its batch. Sensitive products, convolutions and the classifier only store integers: the runtime
turns those back into floats when it loads the file.

Two published methods keep the error low. SmoothQuant (Xiao et al., 2023) moves part of each input channel's
range into the weights. GPTQ (Frantar et al., 2023) lets later weights make up for the rounding of earlier
ones.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from onnxscript import ir
from torch import Tensor

from mpcache.export.graph import save_graph
from mpcache.export.metadata import IMAGES
from mpcache.export.runtime import outputs_on_cpu
from mpcache.runtime.progress import log

PEAK = 127  # of the signed weights
LEVELS = 255  # of the unsigned inputs
SMOOTHING = 0.5  # the power of its range that an input channel is divided by
HEADROOM = 1.2  # other images exceed the observed range, and clipping costs far more than rounding
DAMPING = 0.1  # the inputs are a small sample, so their correlations are only partly trusted
TINY = 1e-12
ROWS_KEPT = 4096  # of each layer's inputs
SENSITIVE_ERROR = 0.04  # a product whose output would move by more keeps its inputs in float32
FEWEST_WEIGHTS = 1024  # a smaller layer stays as it is


class Observed(NamedTuple):
    """What a layer received from the calibration images."""

    rows: Tensor  # a sample, [rows, channels]
    low: Tensor  # of each channel
    high: Tensor


class Inputs(NamedTuple):
    """An input becomes `round(value * factors) + zero`, limited to 0 to 255."""

    factors: Tensor
    zero: int

    @classmethod
    def of(cls, seen: Observed) -> Self:
        peaks = torch.maximum(seen.high, -seen.low)
        smoothing = peaks.clamp_min(peaks.median() / 4 + TINY) ** -SMOOTHING  # a quiet channel may wake up
        low = (seen.low * smoothing).min().clamp_max(0)
        high = (seen.high * smoothing).max().clamp_min(0)
        step = HEADROOM * (high - low + TINY) / LEVELS
        return cls(smoothing / step, round(float(-low * HEADROOM / step)))

    def error(self, rows: Tensor, weights: Tensor) -> float:
        """Compare the typical error that rounding causes in the layer's output with its typical variation."""
        rounded = (rows * self.factors).round().clamp(-self.zero, LEVELS - self.zero) / self.factors
        error = ((rows - rounded) @ weights).norm(dim=1).median()
        variation = ((rows - rows.mean(0)) @ weights).norm(dim=1).median()
        return float(error / (variation + TINY))


def nearest(weights: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the integers and their scales, with one scale for each position along `axis`."""
    others = [other for other in range(weights.ndim) if other != axis]
    scales = weights.abs().amax(others, keepdim=True) / PEAK + TINY
    return (weights / scales).round().to(torch.int8), scales


def compensated(weights: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Round weights [inputs, outputs] so that their product with `rows` changes least.

    A CPU without VNNI adds the products of each two neighbouring inputs in 16 bits. The sum of their two
    weights is therefore kept within the range of one, so that this can never overflow.
    """
    pairs = weights[:-1:2] + weights[1::2]
    scales = torch.cat([weights, pairs]).abs().amax(0) / PEAK + TINY
    moments = (rows.T @ rows).double()
    moments.diagonal().add_(DAMPING * moments.diagonal().median() + 1e-4 * moments.diagonal().mean() + TINY)
    # Row i of `carried` says how much of each earlier weight's error the i-th weight takes on.
    root = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1).T
    carried = (root / root.diagonal()[:, None]).float().contiguous().numpy()
    exact = (weights / scales).numpy()
    integers = exact.copy()
    errors = exact.copy()
    for i in range(len(exact)):
        before = integers[i - 1] if i % 2 else 0 * integers[i]
        wanted = exact[i] + carried[i, :i] @ errors[:i]
        integers[i] = wanted.round().clip(-PEAK - before.clip(max=0), PEAK - before.clip(min=0))
        errors[i] -= integers[i]
    return torch.from_numpy(integers).to(torch.int8), scales


def quantise(model: ir.Model, images: np.ndarray, scratch: Path) -> None:
    """Rewrite the model in place. `images` show the ranges of its layers' inputs."""
    layers = [node for node in _leading_to_answer(model.graph) if _has_weights(node)]
    products = [node for node in layers if node.op_type == "MatMul"]
    observed = _observe(model, list(dict.fromkeys(node.inputs[0] for node in products)), images, scratch)
    writer = _Writer(model.graph)
    in_integers = 0
    for node in layers:
        weights = torch.tensor(_node_weights(node).numpy())
        seen = observed[node.inputs[0]] if node in products else None
        inputs = Inputs.of(seen) if seen else None
        if seen and inputs and inputs.error(seen.rows, weights) <= SENSITIVE_ERROR:
            rounded = compensated(weights / inputs.factors[:, None], seen.rows * inputs.factors)
            writer.multiply_integers(node, inputs, *rounded)
            in_integers += 1
        else:
            gives_rows = node.op_type == "Conv" or node.attributes.get_int("transB")
            writer.store_integers(node, *nearest(weights, axis=0 if gives_rows else 1))
    for name in [name for name, value in model.graph.initializers.items() if not value.uses()]:
        del model.graph.initializers[name]
    log.info(
        "%d layers have 8-bit weights, and %d of them also compute in integers.", len(layers), in_integers
    )


def _leading_to_answer(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that the first output needs. The novelty score magnifies errors, so its own stay float32."""
    needed: set[Any] = {graph.outputs[0]}
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    return [node for node in graph if not needed.isdisjoint(node.outputs)]


def _node_weights(node: Any) -> Any:
    return node.inputs[1].const_value


def _has_weights(node: ir.Node) -> bool:
    weights = _node_weights(node) if node.op_type in ("MatMul", "Gemm", "Conv") else None
    if weights is None:
        return False
    is_matrix = node.op_type == "Conv" or len(weights.shape) == 2
    return is_matrix and weights.dtype == ir.DataType.FLOAT and weights.size >= FEWEST_WEIGHTS


def _observe(model: ir.Model, values: list[Any], images: np.ndarray, scratch: Path) -> dict[Any, Observed]:
    if not values:
        return {}
    answers = list(model.graph.outputs)
    model.graph.outputs[:] = values
    save_graph(model, scratch)
    model.graph.outputs[:] = answers
    parts: dict[ir.Value, list[Observed]] = defaultdict(list)
    random = np.random.default_rng(0)
    for outputs in outputs_on_cpu(scratch, ({IMAGES: image[None]} for image in images)):
        for value, output in zip(values, outputs, strict=True):
            rows = torch.from_numpy(output).reshape(-1, output.shape[-1])
            kept = random.permutation(len(rows))[: ROWS_KEPT // len(images)]
            parts[value].append(Observed(rows[kept], rows.amin(0, keepdim=True), rows.amax(0, keepdim=True)))
    joined = {value: list(map(torch.cat, zip(*parts.pop(value), strict=True))) for value in values}
    return {value: Observed(rows, low.amin(0), high.amax(0)) for value, (rows, low, high) in joined.items()}


class _Writer:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._rounded: dict[ir.Value | None, tuple[ir.Value, ...]] = {}  # several products may share an input

    def store_integers(self, layer: ir.Node, integers: Tensor, scales: Tensor) -> None:
        """The runtime computes Cast and Mul once, but would repeat DequantizeLinear for every batch."""
        floats = self._add(layer, "Cast", self._constant(integers), to=ir.DataType.FLOAT.value)
        layer.replace_input_with(1, self._add(layer, "Mul", floats, self._constant(scales)))

    def multiply_integers(self, layer: ir.Node, inputs: Inputs, integers: Tensor, scales: Tensor) -> None:
        """The runtime fuses a product of two dequantised values into one of integers."""
        source = layer.inputs[0]
        if source not in self._rounded:
            one = self._constant(np.float32(1))
            zero = self._constant(np.uint8(inputs.zero))
            smoothed = self._add(layer, "Mul", source, self._constant(inputs.factors))
            self._rounded[source] = self._add(layer, "QuantizeLinear", smoothed, one, zero), one, zero
        layer.replace_input_with(0, self._add(layer, "DequantizeLinear", *self._rounded[source]))
        weights = map(self._constant, (integers, scales, torch.zeros_like(integers[0])))
        layer.replace_input_with(1, self._add(layer, "DequantizeLinear", *weights, axis=1))

    def _add(self, before: ir.Node, operator: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        node = ir.node(operator, inputs, attributes)
        node.name = node.outputs[0].name = f"int8_node_{len(self._graph)}"
        self._graph.insert_before(before, node)
        return node.outputs[0]

    def _constant(self, values: Tensor | np.generic) -> ir.Value:
        name = f"int8_constant_{len(self._graph.initializers)}"
        tensor = ir.tensor(np.asarray(values), name=name)
        value = ir.val(name, tensor.dtype, list(values.shape), const_value=tensor)
        self._graph.register_initializer(value)
        return value
