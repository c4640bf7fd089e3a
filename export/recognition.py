"""Telling mpcache's ONNX files from those of other tools, without running them."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from mpcache.export.metadata import data_file_of


def is_exported_model(path: Path) -> bool:
    return any(entry.key == "mpcache_version" for entry in _read(path).metadata_props)


def has_data_file(path: Path) -> bool:
    """Whether the model keeps its weights in the file that mpcache would put beside it."""
    places = (entry.value for tensor in _read(path).graph.initializer for entry in tensor.external_data)
    return data_file_of(path).name in places


def _read(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, FileNotFoundError):
        return onnx.ModelProto()
