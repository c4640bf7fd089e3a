"""What a figure is worth: the baseline, rare classes, thresholds, and what has changed."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from sklearn import metrics
from sklearn.dummy import DummyClassifier

import mpcache
from mpcache.metrics.scores import Scored, class_intervals, staged_outcomes
from mpcache.report.classes import catch
from mpcache.tasks import CLASSIFICATION, MULTILABEL, REGRESSION
from mpcache.tasks.task import UNCHANGED, Marks


def scored(task, outputs, targets):
    return Scored(task, targets, staged_outcomes(task, outputs, targets, UNCHANGED))


def relabelled(digits, label, **options):
    """The digits' cache with other labels. Training keeps one in eight of the nines."""
    rows = [("path", "label", "split")]
    for path, digit in tiny.column(digits, "label").items():
        split = path.split("/")[0]
        if split == "test" or digit != "9" or int(Path(path).stem) % 8 == 1:
            rows.append((path, label(int(digit)), split))
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    options |= tiny.OPTIONS | {"resize_mode": "shortest", "group_column": "none"}
    return mpcache.extract("t.csv", "c.h5", root=digits.with_suffix(""), **options)["cache"]


def test_the_baseline_is_that_of_a_constant_answer():
    targets = np.array([2, 2, 2, 0, 1, 2, 0, -1])
    constant = DummyClassifier().fit(targets, targets).predict(targets)
    assert scored(CLASSIFICATION, np.eye(8, 3), targets).baseline == pytest.approx(
        {
            "top1": 0.5,
            "top5": 1,
            "balanced_accuracy": metrics.balanced_accuracy_score(targets, constant),
            "macro_f1": metrics.f1_score(targets, constant, average="macro"),
        }
    )
    marks = np.array([[1, 0], [1, 1], [1, 0], [0, 0]], np.float32)
    assert scored(MULTILABEL, marks, marks).baseline == pytest.approx(
        {"map": 0.5, "macro_f1": 3 / 7, "micro_f1": 0.75}
    )
    values = np.array([[1], [2], [9]], np.float32)
    assert scored(REGRESSION, values, values).baseline["mae"] == pytest.approx(8 / 3)


def test_a_model_that_does_not_beat_the_baseline_is_called_so_first(cli, no_export):
    for number in range(60):
        tiny.save(
            tiny.picture(number), Path("photos", "odd" if number % 4 == 0 else "usual", f"{number}.png")
        )
    mpcache.extract("photos", "c.h5", group_column="none", **tiny.OPTIONS)
    first_line = (
        "The model does not beat the baseline of always giving the commonest answer, which gets 75.0%"
    )
    assert cli("probe", "c.h5", "-o", "run", "--head", "linear").stdout.startswith(first_line)
    assert cli("eval", "run", "c.h5").stdout.startswith(first_line)
    assert f'<p id="opening">{first_line}' in Path("run/report.html").read_text()
    assert "Do not ship it" in Path("run/report.html").read_text()


def test_a_rare_class_is_predicted_by_the_run_and_its_export(digits):
    cache = relabelled(digits, str)
    runs = {
        name: mpcache.probe(cache, name, head="ridge", balance=b)
        for name, b in (("plain", False), ("run", None))
    }
    recalls = {}
    for name in runs:
        with open(f"{name}/classes.csv") as file:
            recalls[name] = next(float(row["recall"]) for row in csv.DictReader(file) if row["class"] == "9")
    assert recalls["run"] > recalls["plain"]
    model = mpcache.export_onnx("run", device="cpu")["model"]
    assert mpcache.evaluate(model, cache)["metrics"]["test"] == pytest.approx(runs["run"]["metrics"]["test"])
    # The documented way back to the plain probabilities.
    image = next(digits.with_suffix("").rglob("*.png"))
    plain, adjusted = (mpcache.load(name).predict(image)[0]["probabilities"] for name in runs)
    record = json.loads(Path("run/run.json").read_text())
    shifts = dict(zip(record["classes"], record["output"]["shift"], strict=True))
    restored = {name: value * np.exp(-shifts[name]) for name, value in adjusted.items()}
    assert {name: value / sum(restored.values()) for name, value in restored.items()} == pytest.approx(
        plain, rel=1e-3
    )


def test_rare_labels_of_several_are_given(digits, shortcuts):
    cache = relabelled(digits, lambda digit: f"d{digit};{'odd' if digit % 2 else 'even'}", task="multilabel")
    plain = mpcache.probe(cache, "plain", head="linear", balance=False)["metrics"]["test"]
    shifted = mpcache.probe(cache, "run", head="linear")["metrics"]["test"]
    assert shifted["map"] == pytest.approx(plain["map"])
    nines = sorted(digits.with_suffix("").glob("test/9/*.png"))
    given = [
        sum("d9" in one["labels"] for one in mpcache.load(name).predict(nines)) for name in ("plain", "run")
    ]
    assert given[0] < given[1]


def test_a_class_interval_counts_a_group_once():
    are_hits = np.arange(40) < 30
    marks = Marks(np.arange(40), np.zeros(40, int), are_hits)
    assert class_intervals(marks, np.arange(40))[0] == pytest.approx((0.598, 0.858, 40), abs=1e-3)  # Wilson's
    assert class_intervals(marks, np.arange(40) // 10)[0] == pytest.approx((0.301, 0.954, 4), abs=1e-3)


def test_the_curve_and_the_thresholds_equal_scikit_learns():
    random = np.random.default_rng(0)
    targets = random.integers(3, size=(2, 120))
    logits = (random.normal(size=(2, 120, 3)) + np.eye(3)[targets]).astype(np.float32)
    splits = {name: scored(CLASSIFICATION, logits[n], targets[n]) for n, name in enumerate(("val", "test"))}
    found = catch(splits, "test", 2)
    of_val, of_test = CLASSIFICATION.probabilities(logits)[:, :, 2]
    precisions, recalls, _ = metrics.precision_recall_curve(targets[1] == 2, of_test)
    wanted = set(zip(recalls.round(6), precisions.round(6), strict=True))
    assert {(round(point["recall"], 6), round(point["precision"], 6)) for point in found["curve"]} <= wanted
    assert len(found["curve"]) == found["images"]
    for row, recall in zip(found["thresholds"], (0.5, 0.8, 0.9, 0.95, 0.99), strict=True):
        assert recall <= np.mean(of_val[targets[0] == 2] >= row["threshold"]) < recall + 0.05
        assert row["false_alarms"] == np.sum(of_test[targets[1] != 2] >= row["threshold"])


@pytest.mark.parametrize("kind", ["run", "model"])
def test_eval_writes_the_report(kind, images, cli, request):
    model = request.getfixturevalue(kind)
    result = cli("eval", model, images / "test", "-o", "out", "--json")
    assert result["baseline"]["test"]["top1"] == pytest.approx(1 / 3)
    assert result["intervals"]["test"][0] < result["metrics"]["test"]["top1"]
    assert "The test top-1 is 100.0% (95% interval" in Path(result["report"]).read_text()
    assert len(Path("out/classes.csv").read_text().splitlines()) == 4
    assert "--force" in cli("eval", model, images / "test", "-o", "out", status=1).stderr
    cli("eval", model, images, "--split", "train", "-o", "out", "--force")


def test_two_runs_are_compared_class_by_class_and_image_by_image(digits, cli):
    answers = {}
    for name, head in (("old", "knn"), ("new", "linear")):
        mpcache.probe(digits, name, head=head)
        answers[name] = {one["path"]: one["label"] for one in mpcache.predict(name, digits)["predictions"]}
    truth = {path: label for path, label in tiny.column(digits, "label").items() if path.startswith("test")}
    old, new = ({path for path in truth if answers[name][path] == truth[path]} for name in answers)
    changes = cli("compare", "old", "new", "-o", "out", "--json")["changes"]
    assert {one["path"] for one in changes["better_images"]} == new - old != set()
    assert {one["path"] for one in changes["worse_images"]} == old - new != set()
    worst = changes["classes"][0]
    assert worst["change"] == pytest.approx(worst["new"]["f1"] - worst["old"]["f1"])
    assert worst["change"] < changes["classes"][-1]["change"]
    assert f"{len(new - old)} of 100 test images got better" in cli("compare", "old", "new").stdout


def test_fit_compares_with_the_model_that_it_supersedes(no_export, monkeypatch):
    monkeypatch.setattr("mpcache.study.fit.tuning_candidates", lambda *_: [])
    photos = tiny.split_folders(Path("photos"))
    assert mpcache.fit(photos, "fit", **tiny.OPTIONS)["changes"] is None
    for number, split in enumerate(["train"] * 10 + ["val", "test"] * 3):
        tiny.save(tiny.picture(number).convert("L"), photos / f"{split}/grey/{number}.png")
    result = mpcache.fit(photos, "fit")
    assert result["changes"]["classes"][-1]["name"] == "grey"
    assert {one["label"] for one in result["changes"]["better_images"]} == {"grey"}
    assert "What has changed since" in Path(result["report"]).read_text()
