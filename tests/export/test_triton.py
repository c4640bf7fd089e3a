"""The Triton repository, against tritonclient's schema and the graph. No server runs here."""

from pathlib import Path

import onnxruntime
import pytest
import tiny
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import mpcache

TYPES = {"tensor(uint8)": model_config_pb2.TYPE_UINT8, "tensor(float)": model_config_pb2.TYPE_FP32}


@pytest.mark.parametrize("flags", [["--novelty"], ["--head-only", "-o", "my head.onnx"]])
def test_the_config_fits_the_schema_and_the_graph(run, cli, flags):
    result = cli("export-onnx", run, "--triton", "models", "--device", "cpu", *flags, "--json")
    [folder] = Path("models").iterdir()
    assert (result["triton"], Path(result["model"]).exists()) == (str(folder), True)
    config = text_format.Parse((folder / "config.pbtxt").read_text(), model_config_pb2.ModelConfig())
    assert config.name == folder.name == ("my-head" if "-o" in flags else "run")
    assert config.max_batch_size > 1
    assert config.HasField("dynamic_batching")
    session = onnxruntime.InferenceSession(folder / "1/model.onnx", providers=["CPUExecutionProvider"])
    for stated, real in ((config.input, session.get_inputs()), (config.output, session.get_outputs())):
        assert [(one.name, one.data_type, ["batch", *one.dims]) for one in stated] == [
            (one.name, TYPES[one.type], one.shape) for one in real
        ]
    assert (folder / config.output[1].label_filename).read_text().splitlines() == list(tiny.COLOURS)


def test_force_keeps_other_versions_of_the_model(run, cli):
    mpcache.export_onnx(run, triton="models", head_only=True, device="cpu")
    assert "--force" in cli("export-onnx", run, "--triton", "models", status=1).stderr
    Path("models/run/config.pbtxt").write_text("max_batch_size: 4")
    assert "holds changes to" in cli("export-onnx", run, "--triton", "models", "--force", status=1).stderr
    assert "lies inside" in cli("export-onnx", run, "--triton", "m", "-o", "m/a/a.onnx", status=1).stderr
    Path("models/run/2").mkdir()
    Path("models/run/2/model.onnx").write_text("mine")
    assert "2/model.onnx" in cli("export-onnx", run, "--triton", "models", "--force", status=1).stderr


def test_force_spares_edited_labels(run, cli):
    command = ["export-onnx", run, "--triton", "models", "--force", "--device", "cpu"]
    cli(*command)
    Path("models/run/labels.txt").write_text("Blue\nGreen\nRed\n")
    assert "changes to labels.txt" in cli(*command, status=1).stderr
    assert Path("models/run/labels.txt").read_text() == "Blue\nGreen\nRed\n"
