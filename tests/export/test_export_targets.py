"""The three targets. That for CUDA meets the real provider, on stubs that compute nothing."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import safetensors.numpy
import tiny
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import mpcache
from mpcache import MpcacheError
from mpcache.export import runtime
from mpcache.heads import HEADS

HERE = Path(__file__).parent
PROVIDER = Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
ATTENTIONS = {"vit": 2, "eva": 2, "beit": 2, "swin": 2, "convnext": 0, "as-mlp": 0, "resnet": 0}
# Those that stay in the graph; the others fold into the weights. MPCACHE_ALL_EXPORTS=1 takes every tuning.
TUNINGS = tiny.IMAGE_TUNINGS if os.environ.get("MPCACHE_ALL_EXPORTS") else ["psrp", "adaptformer", "e2vpt"]
pytestmark = pytest.mark.usefixtures("shortcuts", "no_pilot")


def operators(model):
    return Counter(node.op_type for node in onnx.load(model).graph.node)


@pytest.fixture(scope="module")
def placement(tmp_path_factory):
    if not PROVIDER.exists():
        pytest.skip("this onnxruntime has no CUDA provider")
    folder = tmp_path_factory.mktemp("stubs")
    written = (HERE / "cuda_stubs.c").read_text()
    listing = subprocess.run(
        ["readelf", "-dW", "--dyn-syms", PROVIDER], capture_output=True, text=True
    ).stdout
    imported = re.findall(r"UND (_*cu\w+)(?:@(\S+))?", listing)
    for library in re.findall(r"NEEDED.*\[(libcu.*)\]", listing):
        names = [name for name, of in imported if (of or "libcuda.so.1") == library]
        code = [f"int {name}(void) {{ return 0; }}" for name in names if f" {name}(" not in written]
        (folder / "stub.c").write_text("\n".join([written, *code]))
        (folder / "stub.map").write_text(
            f"{library} {{ global: {'; '.join(names or ['none'])}; local: *; }};"
        )
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{library},--version-script,stub.map"]
        subprocess.run(["cc", *flags, "stub.c", "-o", library], cwd=folder, check=True)

    def find(model):
        stubbed = os.environ | {"LD_LIBRARY_PATH": str(folder)}
        return json.loads(tiny.python(HERE / "cuda_placement.py", model, env=stubbed))[0]

    return find


def assert_on_gpu(placement, attentions, **options):
    """The export checks the file against its run, on the CPU provider."""
    found = placement(mpcache.export_onnx("run", target="cuda", device="cpu", **options)["model"])
    assert found["copied"] == []
    assert found["on_gpu"].get("MultiHeadAttention", 0) == attentions
    assert found["optimised"].get("MultiHeadAttention", 0) == attentions
    assert sum(found["on_gpu"].values()) > 3
    return found["on_gpu"]


def test_an_operator_without_a_cuda_kernel_is_noticed(placement):
    text = "g (float[2, 2] x) => (float[2, 2] y) { a = Relu(x) b = Hardmax(a) y = Relu(b) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}'), "m.onnx")
    assert len(placement("m.onnx")["copied"]) == 2


@pytest.mark.parametrize("family", ATTENTIONS)
def test_each_backbone_stays_on_the_gpu(family, images, placement):
    mpcache.extract(images, "c.h5", **tiny.tunable(family))
    mpcache.probe("c.h5", "run", epochs=1)
    on_gpu = assert_on_gpu(placement, ATTENTIONS[family], novelty=True, fp16=family == "vit")
    if ATTENTIONS[family]:
        assert on_gpu["Conv"] == 1


@pytest.mark.parametrize("head", HEADS)
def test_each_head_stays_on_the_gpu(head, cache, placement):
    mpcache.probe(cache, "run", head=head, epochs=None if HEADS[head].is_solved_with(None) else 1)
    assert "Conv" not in assert_on_gpu(placement, 0, head_only=True)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_each_tuning_stays_on_the_gpu(tuning, images, placement):
    mpcache.probe(images, "run", tune=tuning, epochs=1, **tiny.tunable("vit"))
    assert assert_on_gpu(placement, 2)["Conv"] == 1


def test_a_model_of_the_transformers_library_stays_on_the_gpu(images, placement):
    import transformers

    config = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=64
    )
    transformers.CLIPVisionModel(config).save_pretrained("clip")
    transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64).save_pretrained("clip")
    mpcache.extract(images, "c.h5", backbone="clip", device="cpu")
    mpcache.probe("c.h5", "run", head="linear")
    assert_on_gpu(placement, 2)


def test_text_stays_on_the_gpu(bert, placement):
    rows = [f"the {word} number {n},{word}" for n in range(8) for word in ("rain", "goal")]
    Path("texts.csv").write_text("\n".join(["text,label", *rows]))
    mpcache.probe("texts.csv", "run", backbone=bert, tune="p-tuning-v2", epochs=1, device="cpu")
    assert_on_gpu(placement, json.loads(Path(bert, "config.json").read_text())["num_hidden_layers"])


def in_float16(model):
    """Every number of the graph in half precision, as TensorRT may choose. ONNX's reference then runs it."""
    proto = onnx.load(model)
    for node in proto.graph.node:
        if node.op_type == "ConstantOfShape" and not node.attribute:  # its default is a float32 zero
            zero = onnx.numpy_helper.from_array(np.zeros(1, np.float32))
            node.attribute.append(onnx.helper.make_attribute("value", zero))
    attributes = [attribute for node in proto.graph.node for attribute in node.attribute]
    for tensor in (*proto.graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            half = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(half, tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
            attribute.i = onnx.TensorProto.FLOAT16
    return ReferenceEvaluator(proto, new_ops=[Gemm, LayerNormalization])


class Gemm(OpRun):
    """The reference's would widen its result to float32."""

    op_domain = ""

    def _run(self, left, right, bias=0, transB=0, **_):
        return (left @ (right.T if transB else right) + bias,)


class LayerNormalization(OpRun):
    """The operator's definition has it compute in float32, which the reference does not."""

    op_domain = ""

    def _run(self, values, scale, bias=None, epsilon=None, **_):
        wide = torch.tensor(values).float()
        normal = torch.nn.functional.layer_norm(wide, scale.shape, eps=float(epsilon)).numpy()
        return ((normal * scale + (0 if bias is None else bias)).astype(values.dtype),)


@pytest.mark.parametrize(
    ("head", "target"),
    [
        ("mp", "cuda"),
        ("mp", "portable"),
        *((head, "cuda") for head in ("ridge", "isqrt-cov", "gcp", "bcnn", "knn")),
    ],
)
def test_a_head_is_right_when_it_really_computes_in_float16(head, target, images):
    """With 256 tokens of the size of DINOv2's, the sums of their squares are far beyond float16."""
    mpcache.extract(images, "c.h5", **tiny.OPTIONS | {"img_size": 256})
    mpcache.probe("c.h5", "run", head=head, epochs=None if HEADS[head].is_solved_with(None) else 2)
    mpcache.export_onnx("run", target=target, head_only=True, device="cpu")
    inputs = {name: tiny.stock(Path("c.h5"), name)[::12].astype(np.float16) for name in ("summary", "tokens")}
    inputs["tokens"] = 30 * (inputs["tokens"] - inputs["tokens"].mean(1, keepdims=True)) + inputs["tokens"]
    assert np.square(inputs["tokens"].astype(float)).sum((1, 2)).min() > np.finfo(np.float16).max
    session = onnxruntime.InferenceSession("run.onnx", providers=[runtime.CPU])
    [wanted] = session.run(["logits"], {name: values.astype(np.float32) for name, values in inputs.items()})
    with np.errstate(over="raise", invalid="raise"):
        [found] = in_float16("run.onnx").run(["logits"], inputs)
    assert found.dtype == np.float16
    assert tiny.relative_error(found, wanted) < 0.03


def test_fp16_is_refused_for_a_backbone_that_overflows_it(images):
    import timm

    model = timm.create_model("test_vit", depth=1, img_size=64)
    model.blocks[0].mlp.fc2.bias.data[0] = 60_000
    safetensors.numpy.save_file({k: v.numpy() for k, v in model.state_dict().items()}, "w.safetensors")
    mpcache.extract(images, "c.h5", **tiny.OPTIONS | {"weights": "w.safetensors"})
    mpcache.probe("c.h5", "run", head="linear")
    with pytest.raises(MpcacheError, match="overflow float16"):
        mpcache.export_onnx("run", fp16=True, device="cpu")


def in_opencv(model, pixels):
    import cv2

    network = cv2.dnn.readNetFromONNX(model)
    network.setInput(cv2.Mat(pixels, wrap_channels=False))
    return network.forward("probabilities")


def in_openvino(model, pixels):
    # Its converter sends telemetry as it is imported, and the runtime does without it.
    sys.modules.update({"openvino.tools.ovc": None, "openvino_telemetry": None})
    import openvino

    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(pixels)["probabilities"]


@pytest.mark.parametrize(
    ("family", "options"),
    [("vit", {"blocks": [1, 2]}), ("vit", {"head": "ridge"}), ("convnext", {"blocks": [3, 4]})],
)
def test_opencv_and_openvino_run_the_portable_file(family, options, images):
    mpcache.extract(images, "c.h5", blocks=options.get("blocks"), **tiny.tunable(family))
    mpcache.probe("c.h5", "run", **options)
    model = mpcache.export_onnx("run", target="portable", novelty=True, device="cpu")["model"]
    proto = onnx.load(model)
    assert (proto.ir_version, [entry.domain for entry in proto.opset_import]) == (8, [""])
    pixels = tiny.crops("run", 3)
    [wanted] = onnxruntime.InferenceSession(model, providers=[runtime.CPU]).run(
        ["probabilities"], {"images": pixels}
    )
    for other_runtime in (in_opencv, in_openvino):
        np.testing.assert_allclose(other_runtime(model, pixels), wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "has_gpu", "target"),
    [
        ({}, False, "cpu"),
        ({}, True, "cuda"),
        ({"device": "cpu"}, True, "cpu"),
        ({"fp16": True}, False, "cuda"),
        ({"triton": "models"}, False, "cuda"),
        ({"triton": "models", "target": "cpu"}, False, "cpu"),
    ],
)
def test_the_target_follows_the_device_and_the_options(options, has_gpu, target, run, monkeypatch):
    monkeypatch.setattr(runtime, "provider_works", lambda _: has_gpu)
    result = mpcache.export_onnx(run, **options)
    assert result["target"] == target
    assert ("MultiHeadAttention" in operators(result["model"])) == (target == "cuda")
    if "triton" in options:
        assert ("KIND_CPU" in Path("models/run/config.pbtxt").read_text()) == (target == "cpu")


def test_int8_is_only_for_the_cpu(run):
    with pytest.raises(MpcacheError, match="use --fp16"):
        mpcache.export_onnx(run, int8=True, target="cuda")


def test_fit_refuses_a_gpu_that_it_could_not_export_for_before_it_starts(images, monkeypatch):
    monkeypatch.setattr("mpcache.runtime.devices.resolve_device", lambda *_: torch.device("cpu"))
    monkeypatch.setattr(runtime, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(runtime, "listed_providers", lambda: [runtime.CPU])
    with pytest.raises(MpcacheError, match="CUDA provider does not work"):
        mpcache.fit(images, "out", **tiny.OPTIONS | {"device": "cuda"})
    assert not Path("out").exists()
