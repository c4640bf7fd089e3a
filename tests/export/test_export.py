import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
from PIL import Image

import mpcache
from mpcache import MpcacheError
from mpcache.export import graph


def signature(values):
    tensors = {value.name: value.type.tensor_type for value in values}
    return {
        name: (t.elem_type, [d.dim_param or d.dim_value for d in t.shape.dim]) for name, t in tensors.items()
    }


def test_the_contract_of_the_file(model):
    proto = onnx.load(model)
    onnx.checker.check_model(proto, full_check=True)
    assert proto.ir_version == 8
    assert {entry.domain: entry.version for entry in proto.opset_import} == {"": 18}
    assert signature(proto.graph.input) == {"images": (onnx.TensorProto.UINT8, ["batch", 64, 64, 3])}
    scores = (onnx.TensorProto.FLOAT, ["batch", 3])
    assert signature(proto.graph.output) == {"logits": scores, "probabilities": scores}
    metadata = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert (metadata["classes"], metadata["task"]) == (["blue", "green", "red"], "classification")
    assert (metadata["preprocessing"]["crop"], metadata["mpcache_version"]) == (64, mpcache.__version__)
    assert b"site-packages" not in model.read_bytes()


def test_the_script_beside_the_model_equals_predict(run, tmp_path):
    model = mpcache.export_onnx(run, serve=True, device="cpu")["model"]
    assert set(re.findall(r"^(?:import|from) (\w+)", Path("serve.py").read_text(), re.MULTILINE)) == {
        *("io", "json", "math", "os", "sys", "typing", "numpy", "onnxruntime", "PIL")
    }
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = tiny.picture(3, "blue", (71, 90)).convert("RGBA")
    clear.putalpha(tiny.picture(4, size=(71, 90)).getchannel(0))
    files = [
        tiny.save(tiny.picture(1, "green", (131, 64)), tmp_path / "rotated.jpg", exif=exif),
        tiny.save(tiny.picture(2, size=(30, 47)).convert("L"), tmp_path / "grey.png"),
        tiny.save(clear, tmp_path / "clear.png"),
    ]
    served = [list(row.values()) for row in json.loads(tiny.python("serve.py", model, "cpu", *files))]
    for ours in (model, run):  # a few pixels differ by a grey level
        predicted = tiny.probabilities(mpcache.predict(ours, files, device="cpu"))
        np.testing.assert_allclose(served, predicted, atol=1e-4)


@pytest.mark.parametrize(
    "framing", [{"resize_mode": "longest"}, {"crop_pct": 0.7}, {"resize_mode": "squash"}]
)
def test_the_script_frames_and_regresses_as_mpcache_does(framing, tmp_path, shortcuts):
    table = tiny.stripes(tmp_path / "stripes", {"train": 3, "val": 1}) / "table.csv"
    mpcache.extract(table, "c.h5", task="regression", label_column="angle", **tiny.OPTIONS | framing)
    mpcache.probe("c.h5", "run", head="linear")
    server = tiny.documented_server(mpcache.export_onnx("run", device="cpu")["model"])
    files = [tiny.save(tiny.picture(0, size=size), Path(f"{size}.png")) for size in ((99, 40), (37, 70))]
    wanted = [row["values"] for row in mpcache.predict("run", files)["predictions"]]
    assert sorted(row["angle"] for row in server(files)) == pytest.approx(
        sorted(row["angle"] for row in wanted), abs=0.5
    )


def test_force_replaces_the_script_unless_it_was_edited(run, cli):
    command = ["export-onnx", run, "--serve", "--force", "--device", "cpu"]
    assert "Wrote serve.py" in cli(*command).stdout
    cli(*command)
    with_and_without_digest = (Path("serve.py"), tiny.REPOSITORY / "export/serve_images.py")
    for script in with_and_without_digest:
        Path("serve.py").write_text(script.read_text().replace("white", "black"))
        assert "serve.py" in cli(*command, status=1).stderr
        assert "black" in Path("serve.py").read_text()


def test_fp16_is_half_the_size_and_reports_its_check(run, model, images, tmp_path, cli):
    output = cli("export-onnx", run, "-o", "half.onnx", "--fp16", "--device", "cpu").stdout
    for words in (
        "CPUExecutionProvider",
        "largest difference",
        "100% of labels",
        "ms at batch 8",
        "Next: mpcache",
    ):
        assert words in output
    assert (tmp_path / "half.onnx").stat().st_size < 0.6 * model.stat().st_size
    half, full = (tiny.probabilities(mpcache.predict(path, images)) for path in ("half.onnx", model))
    assert 0 < np.abs(half - full).max() < 2e-2


@pytest.mark.parametrize("head", ["mp", "linear"])
def test_head_only_takes_cached_features(head, cache, images):
    wanted = mpcache.probe(cache, "run", head=head, epochs=2 if head == "mp" else None)["metrics"]
    mpcache.export_onnx("run", head_only=True, device="cpu")
    session = onnxruntime.InferenceSession("run.onnx", providers=["CPUExecutionProvider"])
    inputs = {name: tiny.stock(cache, name).astype(np.float32) for name in ("summary", "tokens")}
    from_images = tiny.probabilities(mpcache.predict("run", images))
    np.testing.assert_allclose(session.run(["probabilities"], inputs)[0], from_images, atol=5e-3)
    assert mpcache.evaluate("run.onnx", cache)["metrics"] == wanted
    with pytest.raises(MpcacheError, match="--head-only"):
        mpcache.predict("run.onnx", images)


def test_pooled_tokens_and_external_data(images, tmp_path, monkeypatch):
    mpcache.extract(images, "c.h5", pool=3, **tiny.OPTIONS)
    wanted = mpcache.probe("c.h5", "run", epochs=4, mix=False)["metrics"]
    monkeypatch.setattr(graph, "MAX_INLINE_BYTES", 1000)
    assert mpcache.export_onnx("run", "out/big.onnx", opset=20)["external_data"] == "out/big.onnx.data"
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(path.name for path in moved.iterdir()) == ["big.onnx", "big.onnx.data"]
    assert mpcache.info(moved / "big.onnx")["bytes"] == sum(path.stat().st_size for path in moved.iterdir())
    assert mpcache.evaluate(moved / "big.onnx", images)["metrics"] == wanted


def test_a_failed_check_leaves_the_earlier_model_and_nothing_else(run, model, tmp_path, monkeypatch, cli):
    def exporting_wrongly(deployed, *arguments):
        deployed.head.head.first_order.weight.data.neg_()
        return graph.trace_graph(deployed, *arguments)

    monkeypatch.setattr("mpcache.export.exporter.trace_graph", exporting_wrongly)
    shutil.copy(model, "m.onnx")
    assert "--force" in cli("export-onnx", run, "-o", "m.onnx", status=1).stderr
    assert "self-check failed" in cli("export-onnx", run, "-o", "m.onnx", "--force", status=1).stderr
    assert tiny.contents(tmp_path) == {"m.onnx": model.read_bytes()}
