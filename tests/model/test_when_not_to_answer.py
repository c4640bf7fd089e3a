"""The novelty score, and thresholds of confidence."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.metrics.abstention import confidence_thresholds
from mpcache.tasks.task import Answers


def novelty(model, images):
    return np.array([one["novelty"] for one in mpcache.predict(model, images, device="cpu")["predictions"]])


@pytest.fixture(scope="module")
def digit_run(digits):
    mpcache.probe(digits, digits.with_name("abstaining"), head="linear")
    return digits.with_name("abstaining")


def test_novelty_is_a_share_of_the_validation_images(digit_run, digits, images):
    scores = novelty(digit_run, digits)[tiny.stock(digits, "images/split") == "val"]
    np.testing.assert_allclose(np.sort(scores), (np.arange(len(scores)) + 0.5) / len(scores), atol=0.04)
    assert novelty(digit_run, images / "val").min() > 0.97


@pytest.mark.parametrize(
    "options",
    [
        {"tune": "lora", "epochs": 1, "refit": True},
        {"task": "multilabel", "label_column": "tags", "head": "linear"},
        {
            "task": "regression",
            "label_column": "angle",
            "head": "linear",
            "split_column": "none",
            "val_fraction": 0,
        },
    ],
)
def test_every_kind_of_run_knows_strange_images(images, options, shortcuts):
    root = tiny.stripes(Path("stripes"), {"train": 10, "val": 5})
    mpcache.probe(root / "table.csv", "run", **options, **tiny.OPTIONS)
    assert novelty("run", images / "val").min() > np.quantile(novelty("run", root / "val"), 0.9)


@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 0.002), ({"fp16": True}, 0.1), ({"int8": True}, 0.4)]
)
def test_an_export_can_give_novelty(run, images, options, tolerance):
    result = mpcache.export_onnx(run, "m.onnx", novelty=True, device="cpu", **options)
    outputs = onnxruntime.InferenceSession("m.onnx", providers=["CPUExecutionProvider"]).get_outputs()
    assert [one.name for one in outputs] == ["logits", "probabilities", "novelty"]
    assert result["max_novelty_difference"] < tolerance
    np.testing.assert_allclose(
        novelty("m.onnx", images / "test"), novelty(run, images / "test"), atol=tolerance
    )


def test_an_older_run_and_a_plain_export_have_no_novelty(model, images):
    shutil.unpack_archive(tiny.REPOSITORY / "tests/fixtures/v1/models.zip", "v1")
    old = "v1/mp"
    for one in (old, model):
        assert "novelty" not in mpcache.predict(one, images / "val/red")["predictions"][0]
    with pytest.raises(MpcacheError, match="has no novelty score"):
        mpcache.export_onnx(old, "m.onnx", novelty=True)


def test_a_threshold_is_the_lowest_at_which_validation_is_right_enough():
    confidence = np.array([0.3, 0.41236, 0.5, *[0.8] * 8, 0.9])
    is_right = np.array([False, True, False, *[True] * 9])
    low, middle, _ = confidence_thresholds(
        {"val": Answers(confidence, is_right), "test": Answers(confidence / 2, is_right)}
    )
    assert (low["min_confidence"], middle["min_confidence"]) == (0.4123, 0.8)
    assert low["answered"]["val"] == {"images": 11, "share": 11 / 12, "accuracy": 10 / 11}
    assert middle["answered"]["test"] == {"images": 0, "share": 0, "accuracy": None}
    assert confidence_thresholds({"val": Answers(confidence, ~is_right)})[0]["min_confidence"] is None


def test_the_report_eval_and_predict_agree_on_a_threshold(digit_run, digits, cli):
    row = mpcache.info(digit_run)["thresholds"][2]
    threshold = row["min_confidence"]
    assert 0 < row["answered"]["test"]["share"] < 1
    assert f"<td>{threshold:g}</td>" in (digit_run / "report.html").read_text()
    assert (
        cli("eval", digit_run, digits, "--min-confidence", threshold, "--json")["answered"] == row["answered"]
    )

    for name in ("p.csv", "p.jsonl") * 2:
        cli("predict", digit_run, digits, "--min-confidence", threshold, "-o", name, "--force")
    in_csv = [one["label"] or None for one in csv.DictReader(Path("p.csv").read_text().splitlines())]
    rows = list(map(json.loads, Path("p.jsonl").read_text().splitlines()))
    assert in_csv == [one["label"] for one in rows]
    assert all(one["abstained"] == (one["label"] is None) == (one["confidence"] < threshold) for one in rows)
    assert (
        sum(not one["abstained"] for one in rows if one["path"].startswith("test"))
        == row["answered"]["test"]["images"]
    )
    assert "(not sure: " in cli("predict", digit_run, digits, "--min-confidence", threshold).stdout
    assert "from 0 to 1" in cli("predict", digit_run, digits, "--min-confidence", 90, status=1).stderr
