import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
from sklearn.calibration import calibration_curve

import mpcache
from mpcache import MpcacheError
from mpcache.runs.run import Run
from mpcache.study import serving_cost

QUICK = {"epochs": 2, "train_tokens": 8, "device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def compared(digits, tmp_path_factory):
    return mpcache.compare(digits, tmp_path_factory.mktemp("compared") / "all", heads="all", **QUICK)


def by_head(result):
    return {row["head"]: row for row in result["results"]}


def test_with_no_flags(cache, cli):
    lines = cli("compare", cache).stdout.splitlines()
    assert [line.split()[0] for line in lines[:6]] == ["head", "linear", "knn", "mp", "attentive", "ridge"]
    assert "versus linear" in lines[0]
    assert lines[2].count("tie") >= 1
    best = json.loads(Path("colours-compare/results.json").read_text())["best"]
    assert lines[-1] == f"Next: mpcache export-onnx {best['run']}"
    with open("colours-compare/results.csv", newline="") as file:
        assert [row["run"] for row in csv.DictReader(file) if row["best"] == "True"] == [best["run"]]


def test_each_row_is_the_run_that_probe_would_make(compared, digits):
    assert len(compared["results"]) == 11
    for head in ("mp", "attentive", "mlp"):
        assert (
            mpcache.probe(digits, head, head=head, **QUICK)["metrics"] == by_head(compared)[head]["metrics"]
        )
        assert tiny.same_weights(head, by_head(compared)[head]["run"])
    for row in compared["results"]:
        assert mpcache.evaluate(row["run"], digits)["metrics"] == row["metrics"]


def test_differences_are_paired_and_noise_is_a_tie(compared):
    linear = by_head(compared)["linear"]
    verdicts = set()
    for row in compared["results"]:
        top1, (low, high) = row["metrics"]["test"]["top1"], row["interval"]
        assert low < top1 < high
        if versus := row["versus_linear"]:
            assert versus["difference"] == pytest.approx(top1 - linear["metrics"]["test"]["top1"])
            low, high = versus["interval"]
            assert versus["verdict"] == ("better" if low > 0 else "worse" if high < 0 else "tie")
            verdicts.add(versus["verdict"])
    assert {"tie", "worse"} <= verdicts


def test_test_labels_change_no_weight_and_no_choice(compared, shuffled_digits):
    shuffled = mpcache.compare(shuffled_digits, heads="all", **QUICK)
    assert shuffled["best"]["head"] == compared["best"]["head"]
    assert shuffled["best"]["metrics"]["test"]["top1"] < 0.3 < compared["best"]["metrics"]["test"]["top1"]
    for one, other in zip(compared["results"], shuffled["results"], strict=True):
        assert tiny.same_weights(one["run"], other["run"])
        records = [json.loads(Path(row["run"], "run.json").read_text()) for row in (one, other)]
        assert all(records[0][key] == records[1][key] for key in ("choices", "output"))


def test_seeds_and_backbones(digits):
    mpcache.extract(digits.with_suffix(""), "other.h5", **tiny.OPTIONS | {"img_size": 32})
    result = mpcache.compare([digits, "other.h5"], "both", heads="knn,mlp", seeds=2, seed=5, **QUICK)
    assert [len(row["seeds"]) for row in result["results"]] == [1, 2, 1, 2]
    row = result["results"][-1]
    assert row["metrics"]["test"]["top1"] == np.mean([one["metrics"]["test"]["top1"] for one in row["seeds"]])
    mpcache.probe(digits, "six", head="mlp", seed=6, **QUICK)
    assert tiny.same_weights("six", "both/digits-mlp-seed6")
    assert not tiny.same_weights("six", "both/digits-mlp-seed5")
    # Each backbone finds other look-alikes, and yet both are judged on the same images.
    assert tiny.column(digits, "split") != tiny.column(Path("other.h5"), "split")
    assert np.array_equal(*(Run.load(Path(f"both/{name}-knn")).trained_on for name in ("digits", "other")))
    assert mpcache.evaluate("both/other-knn", "other.h5")["metrics"] == result["results"][2]["metrics"]


def test_caches_of_other_data_are_refused(flat_images):
    mpcache.extract(flat_images, "a.h5", **tiny.OPTIONS)
    rows = [
        f"{path},{path.parent.name},{'test' if n % 2 else 'train'}"
        for n, path in enumerate(flat_images.rglob("*.png"))
    ]
    Path("splits.csv").write_text("\n".join(["path,label,split", *rows]))
    mpcache.extract("splits.csv", "splits.h5", **tiny.OPTIONS)
    (flat_images / "blue/0000.png").rename(flat_images / "red/moved.png")
    mpcache.extract(flat_images, "labels.h5", **tiny.OPTIONS)
    (flat_images / "red/moved.png").unlink()
    mpcache.extract(flat_images, "images.h5", val_fraction=0, **tiny.OPTIONS)
    for aspect in ("splits", "labels", "images"):
        with pytest.raises(MpcacheError, match=f"their {aspect} differ"):
            mpcache.compare(["a.h5", f"{aspect}.h5"])
    with pytest.raises(MpcacheError, match="no validation split"):
        mpcache.compare("images.h5")


def test_heads_that_a_cache_cannot_serve_are_left_out_unless_named(flat_images, caplog):
    mpcache.extract(flat_images, "c.h5", summary_only=True, **tiny.OPTIONS)
    result = mpcache.compare("c.h5")
    assert (list(by_head(result)), result["split"]) == (["linear", "knn"], "val")
    assert "mp is left out" in caplog.text
    with pytest.raises(MpcacheError, match="--summary-only"):
        mpcache.compare("c.h5", "other", heads="mp")


def test_force_replaces_only_a_comparison(cache, run):
    mpcache.compare(cache, "out", heads="linear")
    with pytest.raises(MpcacheError, match="--force"):
        mpcache.compare(cache, "out", heads="knn")
    mpcache.compare(cache, "out", heads="knn", force=True)
    assert Path("out/linear").exists()
    Path("out/knn/model.onnx").write_text("precious")
    for folder, message in (
        ("out", "knn holds model.onnx"),
        (shutil.copytree(run, "run"), "not a comparison"),
    ):
        with pytest.raises(MpcacheError, match=message):
            mpcache.compare(cache, folder, heads="knn", force=True)


def test_served_probabilities_are_the_calibrated_ones(digits):
    error = mpcache.probe(digits, "run", **QUICK)["calibration"]["error"]["test"]
    assert error["after"] < error["before"] / 2
    predictions = mpcache.predict("run", digits.with_suffix("") / "test")["predictions"]
    confidence = np.array([max(row["probabilities"].values()) for row in predictions])
    is_right = [row["label"] == Path(row["path"]).parent.name for row in predictions]
    gaps = np.abs(np.subtract(*calibration_curve(is_right, confidence, n_bins=15)))
    sizes = np.unique((confidence * 15).astype(int), return_counts=True)[1]
    assert np.average(gaps, weights=sizes) == pytest.approx(error["after"], abs=0.02)


@pytest.fixture(scope="module")
def skewed(digits):
    """Is it a 0, 1 or 2, or another digit? The training split has few of the former."""
    root, rows = digits.with_suffix(""), ["path,label,split"]
    for number, (path, split) in enumerate(tiny.column(digits, "split").items()):
        is_rare = Path(path).parent.name in "012"
        if split != "train" or not is_rare or number % 5 == 0:
            rows.append(f"{path},{'rare' if is_rare else 'common'},{split}")
    (table := digits.with_name("skewed.csv")).write_text("\n".join(rows))
    return mpcache.extract(table, table.with_suffix(".h5"), root=root, **tiny.OPTIONS)["cache"]


@pytest.mark.parametrize("head", ["linear", "mp", "ridge"])
def test_balance_lifts_a_rare_class(head, skewed):
    plain, balanced = (
        mpcache.probe(skewed, str(on), head=head, balance=on, epochs=3 if head == "mp" else None)["metrics"][
            "test"
        ]
        for on in (False, True)
    )
    assert balanced["balanced_accuracy"] > plain["balanced_accuracy"] + 0.02
    assert balanced["auroc"] > 0.8


def test_middle_blocks_get_rows_and_tunings_get_them_when_asked(images):
    mpcache.extract(images, "c.h5", blocks=[1, 2], **tiny.DEEP)
    result = mpcache.compare("c.h5", heads="mp,mp+", tune="lora", from_block=2, seeds=2, **QUICK)
    rows = {Path(row["seeds"][0]["run"]).name.removesuffix("-seed0"): row for row in result["results"]}
    assert list(rows) == ["mp", "mp-block1", "mp-block2", "mp-psrp-from2", "mp-lora-from2"]
    assert all(row["versus_linear"] and row["latency_ms"] > 0 for row in rows.values())
    mpcache.probe("c.h5", "alone", tune="lora", from_block=2, seed=1, **QUICK)
    assert tiny.same_weights("alone", "c-compare/mp-lora-from2-seed1")
    sizes = {name: row["model_bytes"] for name, row in rows.items()}
    assert (
        sizes["mp-block1"]
        < sizes["mp-block2"]
        < sizes["mp"]
        == sizes["mp-lora-from2"]
        < sizes["mp-psrp-from2"]
    )
    exported = Path(mpcache.export_onnx(rows["mp-block2"]["run"])["model"]).stat().st_size
    assert exported == pytest.approx(sizes["mp-block2"], rel=0.1)


def test_a_backbone_that_cannot_be_fetched_only_leaves_out_size_and_latency(cache, monkeypatch):
    monkeypatch.setattr(serving_cost, "restore_features", mock.Mock(side_effect=MpcacheError("Offline.")))
    [row] = mpcache.compare(cache, heads="linear")["results"]
    assert (row["model_bytes"], row["latency_ms"]) == (None, None)


def test_a_stopped_comparison_keeps_its_finished_runs(cache, caplog):
    options = {"heads": "linear", "tune": "bias", "epochs": 2, "device": "cpu"}
    with tiny.stopped_after_a_save():
        mpcache.compare(cache, "out", **options)
    with caplog.at_level("INFO", "mpcache"):
        assert len(mpcache.compare(cache, "out", **options)["results"]) == 2
    assert f"Keeping {Path('out/linear')}" in caplog.text
    assert "Resuming after epoch 1 of 2" in caplog.text
