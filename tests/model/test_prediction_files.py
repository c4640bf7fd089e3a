import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.model.opening import OnnxModel
from mpcache.model.predictions import Outputs


def csv_rows(name):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def failing_at_batch(number, error, monkeypatch):
    classify, calls = OnnxModel.forward, iter(range(1, 1000))

    def classifying(*arguments):
        if next(calls) == number:
            raise error
        return classify(*arguments)

    monkeypatch.setattr(OnnxModel, "forward", classifying)


def test_both_formats_hold_what_is_returned_without_a_file(model, images, cli):
    wanted = mpcache.predict(model, images)["predictions"]
    result = cli("predict", model, images, "-o", "p.csv", "--top-k", 2, "--json")
    assert result == {
        "predictions": None,
        "output": "p.csv",
        "explanations": None,
        "images": 63,
        "skipped": [],
    }
    assert "Wrote p.jsonl: 63 classified" in cli("predict", model, images, "-o", "p.jsonl").stdout
    lines = map(json.loads, Path("p.jsonl").read_text().splitlines())
    for row, line, prediction in zip(csv_rows("p.csv"), lines, wanted, strict=True):
        (label, confidence), (second, probability), _ = prediction["probabilities"].items()
        assert line == prediction | {"confidence": confidence}
        assert (row["path"], row["label"], float(row["confidence"])) == (
            prediction["path"],
            label,
            confidence,
        )
        assert (row["class_2"], float(row["probability_2"])) == (second, probability)


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
def test_what_was_finished_is_kept(error, status, model, images, monkeypatch, cli):
    failing_at_batch(3, error, monkeypatch)
    assert "first 16 images" in cli("predict", model, images, "-o", "p.csv", status=status).stderr
    assert len(csv_rows("p.csv")) == 16
    failing_at_batch(3, error, monkeypatch)
    assert len(cli("predict", model, images, status=status).stdout.splitlines()) == 16


def test_memory_does_not_grow_with_the_probabilities(model, images, monkeypatch):
    start, classes = OnnxModel.__init__, [str(n) for n in range(5000)]

    def with_many_classes(self, *arguments):
        start(self, *arguments)
        self.classes, self.forward = (
            classes,
            lambda pixels: Outputs(np.zeros((len(pixels), 5000), np.float32)),
        )

    def peak(copies):
        tracemalloc.start()
        mpcache.predict(model, [images / "val"] * copies, f"{copies}.csv")
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    monkeypatch.setattr(OnnxModel, "__init__", with_many_classes)
    assert peak(22)[0] - peak(2)[0] < 240 * 5000 * 4 / 4


@pytest.mark.parametrize("name", ["p.csv", "p.jsonl"])
def test_force_replaces_only_predictions(name, model, images):
    mpcache.predict(model, images / "val", name, top_k=2)
    with pytest.raises(MpcacheError, match="replace it with --force"):
        mpcache.predict(model, images / "test", name)
    with pytest.raises(MpcacheError, match="does not exist"):
        mpcache.predict("gone.onnx", images / "test", name, force=True)
    assert "val" in Path(name).read_text()
    assert mpcache.predict(model, images / "test", name, force=True)["images"] == 15
    labels = (
        "path,label,confidence\r\na.png,cat,1\r\n" if name == "p.csv" else '{"path": "a", "label": "cat"}\n'
    )
    Path(name).write_bytes(labels.encode())
    with pytest.raises(MpcacheError, match="not a file of predictions"):
        mpcache.predict(model, images, name, force=True)
    assert Path(name).read_bytes() == labels.encode()


def test_a_file_name_is_no_formula(model):
    tiny.save(tiny.picture(0), Path('=1+2,"x".png'))
    mpcache.predict(model, '=1+2,"x".png', "p.csv")
    assert csv_rows("p.csv")[0]["path"] == './=1+2,"x".png'
