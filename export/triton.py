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
TYPES = {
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
            tensor = value.type.tensor_type
            dims = [dim.dim_value or -1 for dim in tensor.shape.dim[1:]]  # Triton adds the batch itself
            lines += [
                f"{kind} {{",
                f'  name: "{value.name}"',
                f"  data_type: {TYPES[tensor.elem_type]}",
                f"  dims: {dims}",
            ]
            if value.name in metadata.task.output_names:
                lines.append(f'  label_filename: "{LABELS}"')
            lines.append("}")
    lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {WAIT_MICROSECONDS} }}")
    if on_cpu:
        lines.append("instance_group { kind: KIND_CPU }")
    labels = "".join(" ".join(label.splitlines()) + "\n" for label in metadata.classes)
    (folder / CONFIG).write_bytes("".join(f"{line}\n" for line in lines).encode())
    (folder / LABELS).write_bytes(labels.encode(errors="backslashreplace"))
