"""A backbone and a head as one ONNX graph."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn

from mpcache.errors import MpcacheError
from mpcache.export.metadata import Metadata, external_data_path
from mpcache.export.operators import TRANSLATIONS, substitutes
from mpcache.features import Features
from mpcache.heads.head import CalibratedHead
from mpcache.heads.objectives import OBJECTIVES
from mpcache.metrics.novelty import Novelty
from mpcache.tasks import Task

MAX_INLINE_BYTES = 2_000_000_000  # protobuf's limit is 2 GiB, and the graph needs room too
EXPORTER_LOGGERS = ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")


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
        if self.backbone and len(inputs) > 1:  # a file takes a text's ids and mask as two inputs
            inputs = (torch.stack(inputs, dim=1),)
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


class _HalfLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear.half()

    def forward(self, values: Tensor) -> Tensor:
        return self.linear(values.half()).float()


class _ForTarget(nn.Module):
    def __init__(self, model: ExportedModel, target: str) -> None:
        super().__init__()
        self.model = model
        self.target = target
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with substitutes(self.target):
            return self.model(*inputs)


def trace_graph(
    model: ExportedModel, example: dict[str, Tensor], metadata: Metadata, opset: int, target: str
) -> ir.Model:
    """Return the model as a graph. `example` needs several images, or tracing can fix the batch size at 1."""
    free_axes = {0: "batch", 1: "length"} if metadata.tokenizer else {0: "batch"}
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                _ForTarget(model, target),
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
    for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        value.metadata_props.clear()  # these, too, would need a newer version of the format
    program.model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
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
