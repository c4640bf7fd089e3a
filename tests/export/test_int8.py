import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny
import torch
from onnxscript import ir

import mpcache
from mpcache import MpcacheError
from mpcache.export import graph, int8
from mpcache.export.int8 import compensated, nearest

pytestmark = pytest.mark.usefixtures("shortcuts")


def operators(path):
    proto = onnx.load(path)
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    return {node.op_type for node in proto.graph.node}


def test_the_file_is_smaller_and_states_its_true_accuracy(digits, cli):
    wanted = mpcache.probe(digits, "run", epochs=8, precision="fp32")["metrics"]["val"]["top1"]
    check = cli("export-onnx", "run", "-o", "small.onnx", "--int8", "--json")["accuracy"]
    found = mpcache.evaluate("small.onnx", digits, split="val")
    assert (check["float32"], check["int8"]) == (wanted, found["metrics"]["val"]["top1"])
    assert (check["images"], check["source"]) == (found["splits"]["val"], str(digits))
    assert "QuantizeLinear" in operators("small.onnx")
    weights = sum(Path("run", f"{name}.safetensors").stat().st_size for name in ("backbone", "weights"))
    assert Path("small.onnx").stat().st_size < weights / 3
    pixels = mpcache.load("run").preprocess(sorted(digits.with_suffix("").rglob("*.png"))[:8])
    together = tiny.served("small.onnx", pixels)
    assert check["agreement"] > 0.8  # of a random backbone, whose features differ little between images
    np.testing.assert_allclose(tiny.served("small.onnx", pixels[:1]), together[:1], atol=0.1)


def test_sensitive_layers_compute_in_floats(run, images, cli, monkeypatch):
    monkeypatch.setattr(int8, "SENSITIVE_ERROR", 0)
    monkeypatch.setattr(graph, "MAX_INLINE_BYTES", 1000)
    output = cli("export-onnx", run, "-o", "m.onnx", "--int8", "--validation", images / "test").stdout
    for words in ("On 15 validation images", "100.0% in int8", "target is cpu", "m.onnx.data"):
        assert words in output
    assert "QuantizeLinear" not in operators("m.onnx")


def test_a_file_that_loses_too_much_is_not_kept(run, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "nearest", lambda *a, **k: (-(both := nearest(*a, **k))[0], both[1]))
    with pytest.raises(MpcacheError, match=r"nothing was written: on 12 images .* lowers top-1 from 100"):
        mpcache.export_onnx(run, "m.onnx", int8=True)
    assert not tiny.contents(tmp_path)


@pytest.mark.parametrize(
    ("task", "column", "metric"), [("regression", "contrast", "r2"), ("multilabel", "tags", "map")]
)
def test_other_tasks_and_a_run_that_was_trained_live(task, column, metric, monkeypatch):
    monkeypatch.setattr("mpcache.model.accuracy_check.ALLOWED_LOSS", 0.2)  # for 16 images
    table = tiny.stripes(Path("stripes"), {"train": 12, "val": 4}) / "table.csv"
    report = mpcache.probe(
        table, "run", head="linear", task=task, label_column=column, **tiny.tunable("convnext")
    )
    check = mpcache.export_onnx("run", int8=True)["accuracy"]
    assert (check["metric"], check["images"], check["agreement"]) == (metric, 16, None)
    assert check["float32"] == pytest.approx(report["metrics"]["val"][metric], abs=1e-3)


def test_it_asks_for_images_that_are_gone_and_refuses_other_flags(flat_images):
    mpcache.extract(flat_images, "c.h5", **tiny.OPTIONS)
    mpcache.probe("c.h5", "run", head="linear")
    shutil.rmtree(flat_images)
    for _ in ("the images", "the cache too"):
        with pytest.raises(MpcacheError, match="--validation"):
            mpcache.export_onnx("run", int8=True)
        Path("c.h5").unlink(missing_ok=True)
    for options in ({"int8": True, "fp16": True}, {"int8": True, "head_only": True}, {"validation": "."}):
        with pytest.raises(MpcacheError, match="--int8"):
            mpcache.export_onnx("run", **options)


def test_compensation_lowers_the_error_and_cannot_overflow_16_bits():
    torch.manual_seed(0)
    weights, rows = (
        torch.randn(65, 40),
        torch.randn(4000, 8) @ torch.randn(8, 65) + 0.1 * torch.randn(4000, 65),
    )
    integers, scales = compensated(weights, rows[:2000])
    plain = (weights / scales).round()
    ours, theirs = ((rows[2000:] @ (one * scales - weights)).norm() for one in (integers, plain))
    assert ours < 0.6 * theirs
    pairs = torch.stack([integers[:-1:2], integers[1::2]]).int()
    assert 255 * max(pairs.clamp_min(0).sum(0).max(), -pairs.clamp_max(0).sum(0).min()) < 2**15


def test_a_refitted_run_is_judged_by_how_far_its_logits_move(digits, monkeypatch):
    """It gets every image right that it was trained on, and still does if its logits are halved."""

    def halving(model, *_):
        [scale] = [value for name, value in model.graph.initializers.items() if name.endswith("head.scale")]
        scale.const_value = ir.tensor(scale.const_value.numpy() / 2)

    monkeypatch.setattr("mpcache.export.exporter.quantise", halving)
    options = {"head": "ridge", "balance": False}
    mpcache.probe(digits, "plain", refit=False, **options)
    check = mpcache.export_onnx("plain", int8=True)["accuracy"]
    assert check["int8"] == check["float32"]
    mpcache.probe(digits, "refitted", refit=True, **options)
    with pytest.raises(MpcacheError, match="moves the logits enough to lose"):
        mpcache.export_onnx("refitted", int8=True)
