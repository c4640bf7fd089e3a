"""The Triton repository, against tritonclient's schema, the graph and a real server."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tiny
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

import mpcache

TYPES = {"tensor(uint8)": model_config_pb2.TYPE_UINT8, "tensor(float)": model_config_pb2.TYPE_FP32}


TRITON = Path(sys.prefix, "triton/pytriton/tritonserver")  # .ci/run puts it there
# That server has only the Python backend, so this stands in for its ONNX Runtime backend.
BACKEND = """
import pathlib
import numpy
import onnxruntime
import triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, arguments):
        self.folder = pathlib.Path(arguments["model_repository"])
        model = self.folder / "1/model.onnx"
        self.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def execute(self, requests):
        responses = []
        for request in requests:
            inputs = {tensor.name(): numpy.from_dlpack(tensor) for tensor in request.inputs()}
            names = [output.name for output in self.session.get_outputs()]
            outputs = self.session.run(names, inputs)
            tensors = map(triton.Tensor.from_dlpack, names, outputs)  # its own arrays predate NumPy 2
            responses.append(triton.InferenceResponse(list(tensors)))
        with open(self.folder.parents[1] / "batches.txt", "a") as log:
            print(sum(len(request.inputs()[0].as_numpy()) for request in requests), file=log)
        return responses
"""


@contextmanager
def triton_server(repository):
    """Yield a function that posts JSON to a path of the server."""
    backends = Path("backends").resolve()
    (backends / "python").mkdir(parents=True)
    stubs = TRITON / "python_backend_stubs/{}.{}".format(*sys.version_info)
    for file in (*(TRITON / "backends/python").iterdir(), *stubs.iterdir()):
        (backends / "python" / file.name).symlink_to(file)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [TRITON / "bin/tritonserver", f"--model-repository={repository.resolve()}"]
    command += [f"--backend-directory={backends}", f"--cache-directory={TRITON / 'caches'}"]
    command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=0", "--allow-metrics=0"]
    paths = {"PYTHONHOME": sys.base_prefix, "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, body=None):
        with direct.open(
            f"http://127.0.0.1:{port}/v2/{path}", body and json.dumps(body).encode()
        ) as response:
            return json.loads(response.read() or "{}")

    with subprocess.Popen([*command, "--exit-timeout-secs=1"], env=os.environ | paths) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(OSError):
                    post("health/ready")
                    break
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


@pytest.mark.skipif(not TRITON.exists(), reason="tritonserver is not installed; .ci/run installs it")
def test_a_real_server_loads_the_config_warms_up_and_answers(run):
    mpcache.export_onnx(run, triton="models", novelty=True, device="cpu")
    config = Path("models/run/config.pbtxt")
    config.write_text(config.read_text().replace('backend: "onnxruntime"', 'backend: "python"'))
    Path("models/run/1/model.py").write_text(f"import sys; sys.path += {sys.path}\n{BACKEND}")
    pixels = tiny.crops(run, 3)
    images = {"name": "images", "datatype": "UINT8", "shape": pixels.shape, "data": pixels.ravel().tolist()}
    labelled = {"name": "probabilities", "parameters": {"classification": 1}}
    with triton_server(Path("models")) as post:
        assert Path("batches.txt").read_text().split() == ["1", "32"]
        answer = post("models/run/infer", {"inputs": [images], "outputs": [{"name": "logits"}, labelled]})
    outputs = {output["name"]: output["data"] for output in answer["outputs"]}
    assert tiny.relative_error(np.reshape(outputs["logits"], (3, 3)), tiny.served(run, pixels)) < 1e-4
    assert [text.split(":")[2] for text in outputs["probabilities"]] == list(tiny.COLOURS)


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
