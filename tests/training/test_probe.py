import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
from forks import forked_script
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from tiny import same_weights, weights

import mpcache
from mpcache import MpcacheError
from mpcache.heads import objectives

pytestmark = pytest.mark.usefixtures("shortcuts")


def test_it_works_with_no_flags(cache, cli):
    result = cli("probe", cache)
    assert result.stdout.splitlines()[:3] == [
        "split     top-1  balanced  macro F1",
        "val      100.0%    100.0%    100.0%",
        "test     100.0%    100.0%    100.0%",
    ]
    assert result.stdout.endswith("Next: mpcache export-onnx colours-mp\n")
    report = cli("probe", cache, "--head", "linear", "--json")
    assert (report["mode"], report["trainable_parameters"]) == ("cached", 64 * 3 + 3)
    assert 0 < report["seconds"]["train"] < report["seconds"]["total"]


def test_the_same_seed_gives_the_same_run(digits):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        mpcache.probe(digits, name, seed=seed, epochs=1, train_tokens=8)
    assert same_weights("a", "b")
    assert not same_weights("a", "c")


def test_test_labels_change_no_weight(digits, shuffled_digits):
    true, shuffled = (
        mpcache.probe(c, name, epochs=1, lr=[1e-3, 1e-2])
        for c, name in ((digits, "a"), (shuffled_digits, "b"))
    )
    assert same_weights("a", "b")
    assert true["choices"] == shuffled["choices"]
    assert true["calibration"]["temperature"] == shuffled["calibration"]["temperature"]
    assert true["metrics"]["test"]["top1"] > shuffled["metrics"]["test"]["top1"]


def test_the_linear_probe_and_the_metrics_equal_scikit_learns(digits):
    result = mpcache.probe(digits, "run", head="linear", balance=False, refit=False)
    oracle = LogisticRegression(
        C=1 / result["choices"]["penalty"], solver="newton-cg", tol=1e-9, max_iter=1000
    )
    inputs, truth = tiny.examples(digits, "test")
    ours = inputs @ weights("run")["classifier.weight"].T + weights("run")["classifier.bias"]
    shares = np.exp(ours - ours.max(1, keepdims=True))
    wanted = oracle.fit(*tiny.examples(digits, "train")).predict_proba(inputs)
    assert np.abs(shares / shares.sum(1, keepdims=True) - wanted).max() < 0.02
    assert result["metrics"]["test"] == pytest.approx(
        {
            "top1": metrics.accuracy_score(truth, ours.argmax(1)),
            "top5": metrics.top_k_accuracy_score(truth, ours, k=5),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, ours.argmax(1)),
            "macro_f1": metrics.f1_score(truth, ours.argmax(1), average="macro"),
        }
    )


@pytest.mark.parametrize(
    ("centring", "precision"), [("tokens", "fp32"), ("scalar", "fp32"), ("tokens", "bf16")]
)
def test_mp_learns_what_only_the_tokens_show(centring, precision, tmp_path):
    """With no blocks, the class token is the same for all images."""
    for n in range(40):
        stripes = np.random.default_rng(n).integers(0, 255, (64, 1), np.uint8).repeat(64, 1)
        tiny.save(Image.fromarray(stripes.T if n % 2 else stripes), tmp_path / f"data/{n % 2}/{n}.png")
    mpcache.extract("data", "c.h5", **tiny.OPTIONS | {"backbone_args": {"depth": 0}})
    assert mpcache.probe("c.h5", head="linear")["metrics"]["val"]["top1"] == 0.5
    result = mpcache.probe(
        "c.h5", centring=centring, precision=precision, epochs=6, batch_size=8, train_tokens=8
    )
    assert result["metrics"]["val"]["top1"] == 1


def test_the_mix_rescues_a_poor_mp_and_is_part_of_the_saved_head(digits):
    linear = mpcache.probe(digits, head="linear")["metrics"]
    alone = mpcache.probe(digits, "alone", epochs=1, lr=1e-5, mix=False)["metrics"]
    mixed = mpcache.probe(digits, "mixed", epochs=1, lr=1e-5)
    assert alone["val"]["top1"] + 0.1 < linear["val"]["top1"] <= mixed["metrics"]["val"]["top1"] + 0.02
    assert weights("mixed").keys() == weights("alone").keys()
    assert mpcache.evaluate("mixed", digits)["metrics"] == mixed["metrics"]


def test_several_rates_give_the_run_of_the_best_one(digits, cli):
    result = cli("probe", digits, "-o", "many", "--lr", "1e-7,3e-3,1e30", "--epochs", 3, "--no-mix", "--json")
    assert result["choices"] == {"lr": 3e-3, "weight_decay": 0.05}
    mpcache.probe(digits, "one", lr=3e-3, epochs=3, mix=False)
    assert same_weights("many", "one")
    with pytest.raises(MpcacheError, match="lower --lr"):
        mpcache.probe(digits, "none", lr=1e30, epochs=1)


def test_a_streamed_cache_trains_as_well(digits, tmp_path):
    options = {"epochs": 6, "batch_size": 16, "train_tokens": 8, "mix": False}
    held = mpcache.probe(digits, "held", **options)["metrics"]
    streamed = mpcache.probe(digits, "streamed", max_memory=0.0003, **options)["metrics"]
    assert json.loads((tmp_path / "streamed/run.json").read_text())["settings"]["streamed"]
    assert streamed["test"]["top1"] > held["test"]["top1"] - 0.06
    assert mpcache.evaluate("streamed", digits)["metrics"] == streamed


def test_int8_tokens_train_like_float16(digits):
    mpcache.extract(digits.with_suffix(""), "c.h5", dtype="int8", resize_mode="shortest", **tiny.OPTIONS)
    runs = [
        mpcache.probe(c, name, epochs=2, train_tokens=8, mix=False)
        for c, name in ((digits, "a"), ("c.h5", "b"))
    ]
    assert tiny.relative_error(weights("b")["projection.weight"], weights("a")["projection.weight"]) < 0.05
    assert mpcache.evaluate("b", "c.h5")["metrics"] == runs[1]["metrics"]


def test_it_trains_without_a_validation_split(flat_images):
    mpcache.extract(flat_images, "c.h5", val_fraction=0, **tiny.OPTIONS)
    result = mpcache.probe("c.h5", "run", epochs=3)
    assert (result["metrics"], result["warnings"]) == (
        {},
        ["There is no validation split to choose settings or to calibrate on."],
    )
    assert mpcache.evaluate("run", flat_images)["metrics"]["test"]["top1"] == 1


def test_caches_that_cannot_train(flat_images):
    mpcache.extract(flat_images, "c.h5", **tiny.OPTIONS | {"img_size": 16})
    with pytest.raises(MpcacheError, match="one token has no covariance"):
        mpcache.probe("c.h5")
    shutil.rmtree(flat_images / "red"), shutil.rmtree(flat_images / "blue")
    mpcache.extract(flat_images, "one.h5", **tiny.OPTIONS)
    with pytest.raises(MpcacheError, match="two classes or more"):
        mpcache.probe("one.h5")


def test_only_force_replaces_a_run_and_it_replaces_nothing_else(cache, tmp_path):
    mpcache.probe(cache, "run", head="linear")
    with pytest.raises(MpcacheError, match="--force"):
        mpcache.probe(cache, "run", epochs=1)
    mpcache.probe(cache, "run", epochs=1, force=True)
    assert mpcache.info("run")["head"] == "mp"
    (tmp_path / "run/notes.txt").write_text("precious")
    for folder in ("run", "."):
        with pytest.raises(MpcacheError, match="--force"):
            mpcache.probe(cache, folder, head="linear", force=True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_the_candidates_of_a_search_count_their_shared_reading_once(cache):
    rates = [n / 1000 for n in range(1, 41)]
    with mock.patch("time.perf_counter", itertools.count().__next__):  # a clock that ticks when it is read
        seconds = mpcache.probe(cache, "run", head="gap", lr=rates, epochs=2)["seconds"]
    assert 0 < seconds["train"] < seconds["total"]


@pytest.mark.parametrize("head", ["linear", "knn", "mp"])
def test_a_class_found_only_in_validation_changes_no_choice_and_no_temperature(head, digits):
    root = shutil.copytree(digits.with_suffix(""), Path("data"))
    for path in sorted(root.glob("train/*/*"))[::4]:
        (root / "val" / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(root / "val" / path.parent.name / path.name)
    shutil.rmtree(root / "train/9")
    shutil.rmtree(root / "test/9")
    cache, results = shutil.copytree(digits, Path("c.zarr")), []
    for name in ("with", "without"):
        mpcache.extract(root, cache)
        results.append(mpcache.probe(cache, name, head=head, **{"width": 32} if head == "mp" else {}))
        shutil.rmtree(root / "val/9", ignore_errors=True)
    found, wanted = results
    assert found["calibration"]["temperature"] == pytest.approx(
        wanted["calibration"]["temperature"], rel=0.15
    )
    assert found["choices"] == pytest.approx(wanted["choices"], abs=0.11)


def test_scoring_in_parts_gives_the_same_figures(digits, monkeypatch):
    whole = mpcache.probe(digits, "whole", epochs=2, width=32)
    monkeypatch.setattr(objectives, "OUTPUTS_AT_A_TIME", 70)
    parts = mpcache.probe(digits, "parts", epochs=2, width=32)
    assert (parts["metrics"], parts["choices"]) == (whole["metrics"], whole["choices"])
    assert parts["calibration"]["temperature"] == pytest.approx(whole["calibration"]["temperature"], rel=1e-3)


def test_validation_is_scored_without_copies_of_its_logits():
    script = """
import re, torch
from pathlib import Path
from mpcache.heads.objectives import Classification
from mpcache.training.scoring import Fitted, calibrate_and_score
from mpcache.tasks import CLASSIFICATION
targets, logits = torch.arange(10_000) % 4000, torch.randn(10_000, 4000)
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
before = peak()
fitted = Fitted(model=None, seconds=0, validation_outputs=logits)
calibrate_and_score(CLASSIFICATION, fitted, Classification(targets, 4000, False), targets, None)
print((peak() - before) / logits.nbytes)
"""
    assert float(forked_script(script)) < 0.75


def test_a_long_linear_solve_shows_progress(cache, monkeypatch, cli):
    monkeypatch.setattr("mpcache.runtime.progress.SECONDS_BETWEEN_LINES", 0)
    assert "Solving linear: 2 passes over the images" in cli("probe", cache, "--head", "linear").stderr
