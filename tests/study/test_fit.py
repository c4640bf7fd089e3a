"""`fit`. Time limits are tested on a clock that moves only when the work reports progress."""

import csv
import json
import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
import torch

import mpcache
from mpcache import MpcacheError
from mpcache.api import fit as job
from mpcache.backbones.loading import load_backbone
from mpcache.cache.reader import Cache
from mpcache.data.dataset import Dataset, Item, among_hashes
from mpcache.heads.ridge import RidgeProbe
from mpcache.model.torch_model import TorchModel
from mpcache.report.rows import ResultRow
from mpcache.runs.run import Run
from mpcache.runtime import progress
from mpcache.study import backbone_choice, blending, choosing, fit, folds, planning, study
from mpcache.training import schedule, tuned_network
from mpcache.training.dry_run import Cost
from mpcache.training.trainer import Trainer

CANDIDATES = [
    "linear",
    "mp",
    "ridge",
    "mp-block2",
    "mp-block2+3",
    "ridge-block2+3",
    "mp-lora-from2",
    "mp-psrp-from2",
    "mp-lora",
]


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    return tiny.stripes(tmp_path_factory.mktemp("fit") / "stripes", {"train": 8, "val": 5, "test": 4})


@pytest.fixture(autouse=True)
def _short_trainings(monkeypatch):
    monkeypatch.setattr(schedule, "FEWEST_STEPS", 1)
    monkeypatch.setattr(study, "FEWEST_STEPS", 2)


@pytest.fixture
def clock(monkeypatch, no_export, no_pilot):
    """Stands still. An image takes the backbone 0.1 s, a tuning's step 1 s, and an export takes 10 s."""
    clock = mock.Mock(now=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    for module in (job, fit, planning, study, progress):
        monkeypatch.setattr(module, "time", clock)
    measure, dry_run = planning.BackboneCost.measure, tuned_network.dry_run
    monkeypatch.setattr(
        planning.BackboneCost,
        "measure",
        lambda *given: measure(*given)._replace(seconds_per_image=0.1, export_seconds=10),
    )
    monkeypatch.setattr(tuned_network, "dry_run", lambda *given: dry_run(*given) and Cost(0.01, 1))
    return clock


def names(result):
    """Those of the candidates, without what is made of the best ones."""
    return sorted(Path(row["run"]).name for row in result["results"] if not is_derived(row["run"]))


def is_derived(run):
    return re.search("blend|refit|12epochs", Path(run).name)


def saved(folder):
    return sorted(path.name for path in Path(folder, "runs").iterdir() if not is_derived(path))


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_the_exported_model_gives_the_winners_figures(task, stripes, cli):
    column = {"classification": "label", "multilabel": "tags", "regression": "angle"}[task]
    flags = [*tiny.FLAGS, "--backbone-args", '{"depth": 3}', "--task", task, "--label-column", column]
    result = cli("fit", stripes / "table.csv", *flags, "--dtype", "float32", "--json")
    assert names(result) == sorted(
        name for name in CANDIDATES if "ridge" not in name or task == "classification"
    )
    assert (result["model"], result["left_out"]) == (str(Path("table-fit/model.onnx")), [])
    assert result["best"] in result["results"]
    assert result["metrics"] == result["best"]["metrics"] == mpcache.info(result["run"])["metrics"]
    served = mpcache.evaluate(result["model"], stripes / "table.csv", label_column=column)["metrics"]
    assert served["test"] == pytest.approx(result["metrics"]["test"], rel=1e-3)
    assert result["refitted"]
    assert mpcache.predict(result["model"], stripes / "test/000")["predictions"][0]["novelty"] > 0
    assert len(Run.load(Path(result["run"])).trained_on) == 4 * (8 + 5)
    assert all(
        row["model_bytes"] and row["latency_ms"] and "test" in row["metrics"] for row in result["results"]
    )
    assert json.loads(Path("table-fit/results.json").read_text())["best"] == result["best"]
    assert "It is exported as" in Path(result["report"]).read_text()


def test_shuffling_the_test_labels_changes_no_choice(stripes, tmp_path, clock):
    root = shutil.copytree(stripes, tmp_path / "shuffled", ignore=shutil.ignore_patterns("*.csv"))
    files = sorted((root / "test").rglob("*.png"))
    for file, other in zip(files, np.random.default_rng(0).permutation(files), strict=True):
        file.rename(other.with_name(file.name))
    results = [mpcache.fit(source, time_limit=100, class_depth=1, **tiny.DEEP) for source in (stripes, root)]
    assert results[0]["metrics"]["test"] != results[1]["metrics"]["test"]
    assert results[0]["best"]["members"] == results[1]["best"]["members"]
    assert names(results[0]) == names(results[1])
    assert tiny.same_weights(*(result["run"] for result in results))
    assert all(
        tiny.same_weights(f"stripes-fit/runs/{name}", f"shuffled-fit/runs/{name}")
        for name in names(results[0])
    )


def test_more_time_reuses_the_cache_and_the_finished_runs(stripes, clock):
    first = mpcache.fit(stripes, "out", time_limit=125, **tiny.DEEP)
    assert names(first) == sorted([*CANDIDATES[:6], "mp-lora-from2-3epochs"])  # an epoch takes 32 s
    assert [one["name"] for one in first["left_out"]] == CANDIDATES[7:]
    before = {name: Path("out/runs", name, "run.json").stat().st_mtime_ns for name in names(first)}
    with mock.patch("mpcache.extraction.rows.Encoder.start", side_effect=AssertionError):
        assert names(mpcache.fit(stripes, "out", time_limit=125)) == names(first)
        assert names(mpcache.fit(stripes, "out", time_limit=1000)) == sorted({*CANDIDATES, *before})
    assert before == {name: Path("out/runs", name, "run.json").stat().st_mtime_ns for name in before}


def test_ctrl_c_keeps_the_runs_and_the_epochs(stripes, clock, caplog):
    with tiny.stopped_after_a_save():
        mpcache.fit(stripes, "out", time_limit=300, force=True, **tiny.DEEP)
    with caplog.at_level("INFO", "mpcache"):
        mpcache.fit(stripes, "out", time_limit=30, force=True, **tiny.DEEP)
        assert "Trying" not in caplog.text
        result = mpcache.fit(stripes, "out", time_limit=200)  # enough for five more epochs, but not for six
    assert "Resuming after epoch 1 of 6" in caplog.text
    assert "mp-lora-from2" in names(result)


def test_a_candidate_that_overruns_is_never_shipped(stripes, clock, monkeypatch):
    add = study.Study.add

    def slow_after_ridge(self, candidate):
        run = add(self, candidate)
        if candidate.name == "ridge":
            clock.monotonic = lambda: setattr(clock, "now", clock.now + 2) or clock.now
        return run

    monkeypatch.setattr(study.Study, "add", slow_after_ridge)
    result = mpcache.fit(stripes, "out", time_limit=60, **tiny.DEEP)
    assert names(result) == CANDIDATES[:3] == saved("out")
    assert {one["name"] for one in result["left_out"]} >= set(CANDIDATES[3:])


def test_a_candidate_that_runs_out_of_memory_is_left_out(stripes, clock, monkeypatch):
    monkeypatch.setattr(
        RidgeProbe, "solve", mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    )
    result = mpcache.fit(stripes, "out", time_limit=30, **tiny.DEEP)
    assert {"name": "ridge", "reason": "It ran out of memory on cpu."} in result["left_out"]
    assert names(result) == sorted(name for name in CANDIDATES[:6] if "ridge" not in name)


def test_changed_labels_or_a_damaged_run_are_trained_again(stripes, tmp_path, clock):
    root = shutil.copytree(stripes, tmp_path / "images", ignore=shutil.ignore_patterns("*.csv"))
    mpcache.fit(root, "out", time_limit=30, **tiny.DEEP)
    weights = tiny.weights("out/runs/mp")
    Path("out/runs/mp/outcomes.npz").write_bytes(b"PK")
    assert "mp" in names(mpcache.fit(root, "out", time_limit=30))
    (root / "train/000/000.png").rename(root / "train/045/moved.png")
    mpcache.fit(root, "out", time_limit=30)
    assert not np.array_equal(tiny.weights("out/runs/mp")["projection.weight"], weights["projection.weight"])


def test_flags_are_remembered_and_runs_with_others_are_deleted(stripes, clock):
    mpcache.fit(stripes, "out", time_limit=125, views=1, **tiny.DEEP)
    Path("out/runs/mp-block2/notes.txt").write_text("mine")
    mpcache.fit(stripes, "out", time_limit=30, samples=False, seed=1)
    result = mpcache.fit(stripes, "out", time_limit=30)
    assert saved("out") == sorted([*CANDIDATES[:6], "mp-block2.2"])
    assert Path("out/runs/mp-block2/notes.txt").exists()
    assert {row["seeds"][0]["seed"] for row in result["results"]} == {1}
    assert "image/jpeg" not in Path("out/report.html").read_text()


def test_the_users_runs_and_checkpoints_are_spared_even_under_a_candidates_name(cache, clock):
    mpcache.fit(cache, "out", time_limit=15)
    mpcache.probe(cache, "out/runs/mp", seed=7, force=True)
    Path("out/runs/ridge").rename("moved")
    Path("out/runs/ridge").symlink_to(Path("moved").resolve())
    checkpoints = Path("out/runs/mine.unfinished/mpcache-settings.json")
    checkpoints.parent.mkdir()
    checkpoints.write_text("{}")
    paths = [Path("out/runs/mp/run.json"), Path("moved/run.json"), checkpoints]
    before = [path.read_bytes() for path in paths]
    assert names(mpcache.fit(cache, "out", time_limit=15, force=True)) == ["linear", "mp.2", "ridge.2"]
    assert [path.read_bytes() for path in paths] == before


def test_the_superseded_model_is_kept_once_and_no_file_has_an_absolute_path(stripes, clock):
    out = Path("out").resolve()
    assert mpcache.fit(stripes, out, time_limit=30, **tiny.DEEP)["previous"] is None
    model = (out / "model.onnx").read_bytes()
    with mock.patch.object(fit.Fit, "_ship", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        mpcache.fit(stripes, out, time_limit=30, seed=1, force=True, **tiny.DEEP)
    assert Run.load(out).record.seed == 0  # the model that is there still has its run
    with mock.patch.object(study.Study, "train", side_effect=AssertionError):
        result = mpcache.fit(stripes, out, time_limit=16, seed=1, force=True, refit=False, **tiny.DEEP)
    assert [str(path) for path in (out / "previous").iterdir()] == [result["previous"]]
    assert (out / "previous/1/model.onnx").read_bytes() == model
    assert Run.load(out / "previous/1").record.seed == 0
    for path in out.rglob("*"):
        if path.is_file() and "cache.zarr" not in path.parts:
            for folder in (out.parent, stripes.parent):
                assert str(folder).encode() not in path.read_bytes(), path


def test_a_renamed_target_is_renamed_in_the_model(stripes, tmp_path, clock):
    table = shutil.copytree(stripes, tmp_path / "images") / "table.csv"
    for name in ("angle", "degrees"):
        table.write_text(table.read_text().replace("angle", name))
        result = mpcache.fit(table, "out", time_limit=30, task="regression", label_column=name, **tiny.DEEP)
        assert mpcache.info(result["run"])["classes"] == [name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "regression", "label_column": "angle", "balance": True}, "is for classes"),
        ({"split_column": "none", "val_fraction": 0}, "above 0"),
    ],
)
def test_what_cannot_work_is_refused_before_extraction(options, message, stripes):
    Path("empty").mkdir()
    with pytest.raises(MpcacheError, match=message):
        mpcache.fit(stripes / "table.csv", "empty", **tiny.DEEP | options)
    assert not list(Path("empty").iterdir())


def test_an_extraction_that_cannot_fit_is_refused_at_once_with_a_size_that_would(stripes, clock):
    options = tiny.DEEP | {"img_size": 160}
    with pytest.raises(
        MpcacheError, match=r"--time-limit 17 is too short: extraction needs about 7 s, .* --img-size 96,"
    ):
        mpcache.fit(stripes, "out", time_limit=17, **options)
    with pytest.raises(MpcacheError, match="No smaller image size or backbone would fit"):
        mpcache.fit(stripes, "out", time_limit=13.1, **options)
    assert not Path("out").exists()


def test_a_cache_is_a_source(cache, clock):
    assert names(mpcache.fit(cache, "out", time_limit=15)) == CANDIDATES[:3]
    with pytest.raises(MpcacheError, match="--img-size was fixed"):
        mpcache.fit(cache, "other", img_size=32)


def test_another_folder_and_a_bad_limit_are_refused(images):
    with pytest.raises(MpcacheError, match="is not a fit that mpcache wrote"):
        mpcache.fit(images, images, force=True, **tiny.OPTIONS)
    for limit in (0, float("nan"), "60"):
        with pytest.raises(MpcacheError, match="positive number of seconds"):
            mpcache.fit(images, time_limit=limit)


@pytest.mark.parametrize(
    ("gains", "winner"),
    [
        ({"mp-block2": 0.5, "lora": 0.9}, "mp"),
        ({"linear": 1.2, "mp-block2": 1.5}, "mp-block2"),
        ({"mp-block2": 1.5, "lora": 2}, "mp-block2"),
        ({"mp-block2": 1.5, "lora": 3}, "lora"),
        ({"lora": -3}, "mp"),
    ],
)
def test_a_slower_candidate_needs_a_lead_of_one_standard_error(gains, winner):
    """Each candidate's errors have noise of their own, so that the gains are in standard errors."""
    count = 400
    items = [Item(f"{n}.png", "a", "val", content=n.to_bytes(2)) for n in range(count)]
    rows = {}
    for number, (name, gain) in enumerate(({"mp": 0} | gains).items()):
        errors = (-1.0) ** (np.arange(count) >> number) / 2**0.5 - gain / count**0.5
        run = mock.Mock(tuning="lora" if name == "lora" else None, on_folds=None, classes=["a"])
        run.record = mock.Mock(untrained=[], mode="cached", is_balanced=False)
        run.splits = {"val": mock.Mock(squared_errors=mock.Mock(return_value=errors))}
        rows[name] = ResultRow("cache", Dataset(Path(), items), [run])
    assert choosing.choose(list(rows.values()), ["a"], default=rows["mp"]) is rows[winner]


@pytest.mark.parametrize("favours_mp", [True, False])
def test_doubt_between_heads_is_settled_by_cross_validation(favours_mp, stripes, clock, monkeypatch):
    cross_validate = folds.cross_validate
    errors = {}

    def biased(members, *arguments):
        [(config, *_)] = members
        found = cross_validate(members, *arguments)
        errors[config.head, config.blocks] = found.squared_errors(False)
        is_mp = (config.head, config.blocks) == ("mp", None)
        found.stages["brier"] += 10 * (is_mp != favours_mp)
        return found

    monkeypatch.setattr(folds, "cross_validate", biased)
    monkeypatch.setattr(blending, "MOST_MEMBERS", 1)
    monkeypatch.setattr(choosing, "CLEAR_LEAD", np.inf)
    monkeypatch.setattr(fit, "TIME_OF_A_HEAD", 1000)
    result = mpcache.fit(stripes, "out", time_limit=30, **tiny.DEEP)
    assert [values.shape for values in errors.values()] == [(32,), (32,)]
    assert (Path(result["run"]).name == "mp-refit") == favours_mp


def test_a_refit_keeps_the_estimate_and_the_calibration_from_before_it(stripes, clock, monkeypatch, cli):
    monkeypatch.setattr(blending, "MOST_MEMBERS", 1)
    plain = mpcache.fit(stripes, "out", time_limit=30, refit=False, balance=False, **tiny.DEEP)
    refitted = mpcache.fit(stripes, "out", time_limit=30)
    assert refitted["run"] == plain["run"] + "-refit"
    assert not tiny.same_weights(plain["run"], refitted["run"])
    assert refitted["metrics"]["val"] == pytest.approx(plain["metrics"]["val"])
    runs = [Run.load(Path(result["run"])) for result in (plain, refitted)]
    assert runs[0].temperature == pytest.approx(runs[1].temperature)
    assert [len(run.trained_on) for run in runs] == [32, 52]
    assert "Its val figure is from before that" in cli("fit", stripes, "-o", "out", "--time-limit", 30).output


def test_a_refit_that_is_cut_short_is_not_shipped(stripes, clock, monkeypatch):
    continue_from = Trainer.continue_from

    def slow(*arguments):
        clock.now += 1000
        continue_from(*arguments)

    monkeypatch.setattr(Trainer, "continue_from", slow)
    result = mpcache.fit(stripes, "out", time_limit=30, **tiny.DEEP)
    assert not result["refitted"]
    assert len(Run.load(Path("out")).trained_on) == 32
    assert any(one["name"].endswith("-refit") for one in result["left_out"])
    assert not list(Path("out/runs").glob("*refit*"))


def test_with_few_images_and_no_test_split_all_are_held_out_in_turn(stripes, tmp_path, clock, monkeypatch):
    root = shutil.copytree(stripes, tmp_path / "images", ignore=shutil.ignore_patterns("*.csv", "test"))
    assert mpcache.fit(root, "given", time_limit=30, **tiny.DEEP)["cross_validated"] is None
    shutil.rmtree(root / "val")
    result = mpcache.fit(root, "out", time_limit=30, group_column="none", **tiny.DEEP)
    in_turn = result["cross_validated"]
    assert in_turn["images"] == 32
    assert in_turn["interval"][0] < in_turn["metrics"]["top1"] <= in_turn["interval"][1]
    assert (result["metrics"]["val"], result["intervals"]["val"]) == (in_turn["metrics"], in_turn["interval"])
    page = Path("out/report.html").read_text()
    assert "32 images were held out in turn" in page
    assert "24 train, 8 val" in page
    with open("out/classes.csv") as file:
        assert sum(int(row["images"]) for row in csv.DictReader(file)) == 32
    assert f"(95% interval {in_turn['interval'][0]:.1%}" in page
    monkeypatch.setattr(folds, "cross_validate", mock.Mock(side_effect=AssertionError))
    assert mpcache.fit(root, "out", time_limit=30)["cross_validated"] == in_turn


def test_the_folds_of_a_tuned_blend_never_see_their_own_images(stripes, tmp_path, monkeypatch):
    root = shutil.copytree(stripes / "train", tmp_path / "images")
    blend_of(monkeypatch, {"ridge": 0.5, "mp-lora-from2": 0.5})
    tunings = fit.tuning_candidates
    monkeypatch.setattr(fit, "tuning_candidates", lambda *given: list(tunings(*given))[:1])
    assemble = mock.Mock(side_effect=folds.assemble)
    monkeypatch.setattr(folds, "assemble", assemble)
    result = mpcache.fit(root, "out", group_column="none", **tiny.DEEP)
    assert result["cross_validated"]["images"] == 32
    of_blend = [call.args for call in assemble.call_args_list if len(call.args[0]) == 2]
    assert len(of_blend) == folds.FOLDS
    for runs, _, data in of_blend:
        held_out = data.dataset.split("test")
        assert [run.tuning for run in runs] == [None, "lora"]
        assert [len(run.trained_on) for run in runs] == [32 - len(held_out)] * 2
        assert not any(among_hashes(held_out, run.trained_on) for run in runs)


def blend_of(monkeypatch, shares):
    def choose(leader, rows, *_):
        present = {row.run.path.name: row for row in rows}
        return (
            {present[name]: shares[name] for name in shares}
            if shares.keys() <= present.keys()
            else {leader: 1}
        )

    monkeypatch.setattr(study, "choose_blend", choose)


@pytest.mark.parametrize(
    ("shares", "options"),
    [
        ({"ridge-block2+3": 0.5, "linear": 0.2, "mp-block2": 0.3}, tiny.DEEP),
        ({"mp-lora-from2": 0.7, "ridge": 0.3}, tiny.DEEP),
        ({"mp-ssf-from3": 0.4, "ridge-block2+3": 0.3, "mp": 0.3}, tiny.tunable("convnext")),
    ],
    ids=["heads", "tuning", "grids"],
)
def test_a_blend_is_one_model_that_does_all_that_a_run_does(shares, options, stripes, monkeypatch):
    blend_of(monkeypatch, shares)
    tunings = fit.tuning_candidates
    monkeypatch.setattr(fit, "PREFERRED_TUNINGS", ["lora", "ssf"])
    monkeypatch.setattr(fit, "tuning_candidates", lambda *given: list(tunings(*given))[:1])
    result = mpcache.fit(stripes, "out", dtype="float32", balance=False, **options)
    assert result["best"]["members"] == {f"{name}-refit": share for name, share in shares.items()}

    def logits(model):
        found = np.log(tiny.probabilities(mpcache.predict(model, stripes / "test", top_k=4)))
        return found - found.mean(1, keepdims=True)

    blended = logits(result["run"])
    summed = sum(share * logits(f"out/runs/{name}-refit") for name, share in shares.items())
    assert tiny.relative_error(blended * Run.load(Path("out")).temperature, summed) < 1e-3
    assert tiny.relative_error(logits(result["model"]), blended) < 1e-3
    for source in (stripes, result["cache"]):
        found = mpcache.evaluate(result["run"], source)["metrics"]["test"]
        assert found == pytest.approx(result["metrics"]["test"], rel=1e-3)

    image = stripes / "test/000/000.png"
    [row] = mpcache.predict("out", image, explain="maps")["predictions"]
    [leader] = mpcache.predict(f"out/runs/{next(iter(shares))}-refit", image)["predictions"]
    assert row["novelty"] == pytest.approx(leader["novelty"], abs=0.02)
    assert list(Path("maps").glob("*.html"))
    small = mpcache.export_onnx("out", "small.onnx", int8=True, novelty=True)
    assert tiny.relative_error(logits(small["model"]), blended) < 0.2


@pytest.mark.parametrize(("noise", "members"), [("own", 2), ("shared", 1), ("own, on a second pass", 1)])
def test_a_member_joins_only_if_it_earns_its_latency(noise, members, cache, clock):
    """Two heads with errors of their own are better together, by about a standard error here."""
    mpcache.fit(cache, "out", time_limit=15, refit=False)
    random = np.random.default_rng(0)
    dataset = Cache(cache).catalog.dataset
    rows = []
    for name in ("linear", "mp"):
        run = Run.load(Path("out/runs", name))
        run.load_outcomes(dataset)
        random = np.random.default_rng(0) if noise == "shared" else random
        truth = np.eye(3)[run.splits["val"].targets]
        run.validation_outputs = ((truth + random.normal(0, 0.7, truth.shape)) * run.temperature).astype("f4")
        rows.append(ResultRow("cache", dataset, [run]))
    if "second" in noise:
        rows[0].run.blocks = [1]
        rows[1].run.blocks = [12]
    assert len(blending.choose_blend(rows[0], rows, depth=12)) == members


@pytest.fixture
def timed_exports(monkeypatch, clock):
    """A block takes 10 ms in PyTorch and in a file, or 6 in int8."""

    def measure(self, run):
        run.record.latency_ms = 10 * max(run.blocks or [3]) + 20 * (run.head == "blend")
        run.record.model_bytes = 1

    def export(run, path, *_, int8_check=None, **__):
        path.write_text(f"{run.path.name}, {bool(int8_check)}")
        latency = run.record.latency_ms * (0.6 if int8_check else 1)
        accuracy = int8_check and {"metric": "top1", "float32": 0.9, "int8": 0.895}
        return {"external_data": None, "latency_ms": {"1": latency}, "accuracy": accuracy}

    monkeypatch.setattr(study.ServingCosts, "measure", measure)
    monkeypatch.setattr(fit, "export_run", export)


@pytest.mark.parametrize(("most", "in_int8"), [(25, None), (13, True)])
def test_the_shipped_file_keeps_the_latency(most, in_int8, stripes, timed_exports):
    result = mpcache.fit(stripes, "out", time_limit=60, max_latency=most, **tiny.DEEP)
    assert result["export"]["latency_ms"]["1"] <= most == result["max_latency"]
    assert Path("out/model.onnx").read_text().startswith(Path(result["run"]).name + ",")
    assert "against latency" in Path("out/report.html").read_text()
    if in_int8:
        assert Path("out/model.onnx").read_text() == "mp-block2-refit, True"
        assert "89.5% against 90.0%" in Path("out/report.html").read_text()
        again = mpcache.fit(stripes, "out", time_limit=60, max_latency=20)
        assert Path(again["previous"], "model.onnx").read_text() == "mp-block2-refit, True"


def test_a_blend_that_proves_too_slow_gives_way_to_a_single_run(stripes, timed_exports, monkeypatch):
    def blend_unless_too_slow(leader, rows, depth, most_ms):
        other = next(row for row in rows if row is not leader and not row.run.blocks)
        return {leader: 0.5, other: 0.5} if most_ms > 35 else {leader: 1}

    monkeypatch.setattr(study, "choose_blend", blend_unless_too_slow)
    monkeypatch.setattr(fit, "INT8_AT_BEST", 1)
    result = mpcache.fit(stripes, "out", time_limit=60, max_latency=45, **tiny.DEEP)
    assert any(row["members"] for row in result["results"])
    assert (result["best"]["members"], result["export"]["latency_ms"]["1"]) == (None, 30)


def test_the_best_tuning_gets_twice_the_epochs_and_all_is_kept_for_a_rerun(stripes, clock, monkeypatch):
    blend_of(monkeypatch, {"mp-lora-from2": 0.5, "mp": 0.5})
    monkeypatch.setattr(fit, "tuning_candidates", lambda *_: [{"tune": "lora", "from_block": 2}])
    first = mpcache.fit(stripes, "out", time_limit=2000, **tiny.DEEP)
    assert Run.load(Path("out/runs/mp-lora-from2-12epochs")).record.settings["epochs"] == 12
    stamp = Path(first["run"], "run.json").stat().st_mtime_ns
    again = mpcache.fit(stripes, "out", time_limit=2000)
    assert {len(row["seeds"]) for row in again["results"]} == {1}
    assert (again["run"], Path(again["run"], "run.json").stat().st_mtime_ns) == (first["run"], stamp)
    with pytest.raises(MpcacheError, match="is a blend, and so no recipe"):
        mpcache.probe(first["cache"], "run", recipe=first["run"])


def test_a_blend_is_scored_from_a_cache_without_the_last_tokens(stripes, clock, monkeypatch):
    mpcache.extract(stripes, "c.h5", summary_only=True, blocks=[2], **tiny.DEEP)
    monkeypatch.setattr(blending, "LEAST_LEAD", -1000)
    result = mpcache.fit("c.h5", "out", time_limit=200)
    assert not TorchModel(Run.load(Path(result["run"])), "cpu").cache_problem(Cache(Path("c.h5")))


def test_a_latency_that_nothing_keeps_names_the_nearest_and_spares_the_model(stripes, timed_exports):
    mpcache.fit(stripes, "out", time_limit=60, **tiny.DEEP)
    model = Path("out/model.onnx").read_text()
    with pytest.raises(MpcacheError, match=r"--max-latency 5\. The nearest is mp-block2-refit, at 20\.0 ms"):
        mpcache.fit(stripes, "out", time_limit=60, max_latency=5)
    assert Path("out/model.onnx").read_text() == model


@pytest.fixture
def shortlist(monkeypatch, clock):
    """Tiny backbones stand in: the default is blind, one rival sees, and one cannot be fetched."""

    def load(config):
        if config.backbone == "absent":
            raise MpcacheError("It cannot be downloaded.")
        small = replace(config, backbone="test_resnet", weights="none", img_size=config.img_size or "224")
        backbone = load_backbone(small)
        if config.backbone != "rival":
            backbone.model.conv1[0].weight.data.zero_()
        return backbone

    for module in ("extraction.extractor", "study.backbone_choice"):
        monkeypatch.setattr(f"mpcache.{module}.load_backbone", load)
    default = backbone_choice.SHORTLIST[0]
    listed = [default._replace(name=name) for name in (default.name, "absent", "rival")]
    monkeypatch.setattr(backbone_choice, "SHORTLIST", listed)
    monkeypatch.setattr(backbone_choice, "PILOT_IMAGES", (40, 100))


def test_fit_chooses_a_backbone_unless_one_is_named(stripes, shortlist, caplog):
    def sees(folder):
        return np.ptp(tiny.stock(Path(folder, "cache.zarr"), "summary").astype(float), axis=0).max() > 0

    with caplog.at_level("INFO", "mpcache"):
        mpcache.fit(stripes, "out", img_size=64, time_limit=200)
    assert "downloaded, unless they are here already: absent (88 MB), rival (88 MB)" in caplog.text
    assert "absent is left out of the pilot. It cannot be downloaded." in caplog.text
    assert "Backbone: rival at 64, by a pilot on 52 images" in caplog.text
    assert sees("out")
    with (
        mock.patch.object(fit.Fit, "_train", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        mpcache.fit(stripes, "out", img_size=64, time_limit=200, force=True)
    with caplog.at_level("INFO", "mpcache"):  # this limit would afford no pilot
        mpcache.fit(stripes, "out", img_size=64, time_limit=30, force=True)
    assert "Backbone: rival at 64, as before" in caplog.text
    assert sees("out")
    mpcache.fit(stripes, "named", img_size=64, time_limit=30, backbone=backbone_choice.DEFAULT_BACKBONE)
    assert not sees("named")


@pytest.mark.parametrize(
    ("images", "limit", "most_ms", "expected"),
    [
        (100, math.inf, math.inf, ["dinov2-small 224", "convnext 224", "dinov2-base 224"]),
        (2000, 240, math.inf, ["dinov2-small 112", "convnext 168", "mobilenetv3 224"]),
        (6000, 240, math.inf, ["dinov2-small 112", "mobilenetv3 224"]),
        (100_000, 600, math.inf, []),
        (100, math.inf, 5, ["mobilenetv3 112"]),
        (100, math.inf, 0.1, ["mobilenetv3 112"]),
    ],
)
def test_the_options_are_those_that_the_limits_afford(images, limit, most_ms, expected):
    options = backbone_choice.affordable_options(224, False, 0.1, images, limit, most_ms)
    found = [f"{re.sub('^.*/|_.*', '', option.listed.name)} {option.size}" for option in options]
    assert found == expected
