"""A model repository for NVIDIA's Triton Inference Server."""

import re
import shutil
from pathlib import Path

import onnx

from mpcache.export.metadata import Metadata, external_data_path
from mpcache.runtime.outputs import FolderKind

TRITON_MODEL = FolderKind("a Triton model", option="--triton")
CONFIG = "config.pbtxt"
LABELS = "labels.txt"
MODEL = "1/model.onnx"
MOST_IMAGES = 32  # of a batch
WAIT_MICROSECONDS = 1000  # for a request to be joined by others
ANY_LENGTH = -1
WARM_UP_LENGTH = 8  # of a text
TYPES: dict[int, str] = {
    onnx.TensorProto.UINT8: "TYPE_UINT8",
    onnx.TensorProto.FLOAT: "TYPE_FP32",
    onnx.TensorProto.INT64: "TYPE_INT64",
}


def model_folder(repository: Path, model: Path) -> Path:
    """A model's name is part of its URL, so only plain characters stay."""
    return repository / (re.sub(r"[^A-Za-z0-9_.-]+", "-", model.stem).strip(".-") or "model")


def copy_model(model: Path, folder: Path) -> None:
    (folder / MODEL).parent.mkdir(parents=True)
    shutil.copyfile(model, folder / MODEL)
    data = external_data_path(model)
    if data.exists():  # the graph refers to it by this name
        shutil.copyfile(data, (folder / MODEL).with_name(data.name))


def complete_model(folder: Path, name: str, on_cpu: bool) -> None:
    """Write the config and the labels for the exported file in this folder."""
    model = onnx.load(folder / MODEL, load_external_data=False)
    metadata = Metadata.decode(folder / MODEL, {entry.key: entry.value for entry in model.metadata_props})
    lines = [f'name: "{name}"', 'backend: "onnxruntime"', f"max_batch_size: {MOST_IMAGES}"]
    for kind, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            labels = f' label_filename: "{LABELS}"' if value.name in metadata.task.output_names else ""
            lines.append(f'{kind} {{ name: "{value.name}" {_type_and_dims(value, ANY_LENGTH)}{labels} }}')
    for batch_size in (1, MOST_IMAGES):  # or the first requests would wait for the choice of kernels
        lines += ["model_warmup {", f'  name: "batch of {batch_size}"', f"  batch_size: {batch_size}"]
        for value in model.graph.input:
            zeros = f"{_type_and_dims(value, WARM_UP_LENGTH)} zero_data: true"
            lines.append(f'  inputs {{ key: "{value.name}" value {{ {zeros} }} }}')
        lines.append("}")
    lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {WAIT_MICROSECONDS} }}")
    if on_cpu:
        lines.append("instance_group { kind: KIND_CPU }")
    labels = "".join(" ".join(label.splitlines()) + "\n" for label in metadata.classes)
    (folder / CONFIG).write_bytes("".join(f"{line}\n" for line in lines).encode())
    (folder / LABELS).write_bytes(labels.encode(errors="backslashreplace"))


def _type_and_dims(value: onnx.ValueInfoProto, free_length: int) -> str:
    tensor = value.type.tensor_type
    dims = [dim.dim_value or free_length for dim in tensor.shape.dim[1:]]  # Triton adds the batch itself
    return f"data_type: {TYPES[tensor.elem_type]} dims: {dims}"
