"""`fit`. Time limits are tested on a clock that moves only when the work reports progress."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.api import fit as job
from mpcache.data.dataset import Dataset, Item
from mpcache.report.rows import ResultRow
from mpcache.runs.run import Run
from mpcache.runtime import progress
from mpcache.study import choosing, fit, planning, study
from mpcache.training import schedule, tuned_network
from mpcache.training.dry_run import Cost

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
    return sorted(Path(row["run"]).name for row in result["results"])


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
    for split in ("val", "test"):
        assert served[split] == pytest.approx(result["metrics"][split], rel=1e-3)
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
    assert Path(results[0]["run"]).name == Path(results[1]["run"]).name
    assert names(results[0]) == names(results[1])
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
    assert names(result) == CANDIDATES[:3] == sorted(path.name for path in Path("out/runs").iterdir())
    assert {one["name"] for one in result["left_out"]} >= set(CANDIDATES[3:])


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
    assert sorted(path.name for path in Path("out/runs").iterdir()) == sorted(
        [*CANDIDATES[:6], "mp-block2.2"]
    )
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
        result = mpcache.fit(stripes, out, time_limit=16, seed=1, force=True, **tiny.DEEP)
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
        run = mock.Mock(tuning="lora" if name == "lora" else None, cross_validated=None, classes=["a"])
        run.record = mock.Mock(untrained=[], mode="cached", is_balanced=False)
        run.splits = {"val": mock.Mock(squared_errors=mock.Mock(return_value=errors))}
        rows[name] = ResultRow("cache", Dataset(Path(), items), [run])
    assert choosing.choose(list(rows.values()), ["a"], default=rows["mp"]) is rows[winner]


@pytest.mark.parametrize("favours_mp", [True, False])
def test_doubt_between_heads_is_settled_by_cross_validation(favours_mp, stripes, clock, monkeypatch):
    cross_validate = choosing.cross_validate
    errors = {}

    def biased(config, data, hardware):
        errors[config.head, config.blocks] = cross_validate(config, data, hardware)
        is_mp = (config.head, config.blocks) == ("mp", None)
        return errors[config.head, config.blocks] + 10 * (is_mp != favours_mp)

    monkeypatch.setattr(choosing, "cross_validate", biased)
    monkeypatch.setattr(choosing, "CLEAR_LEAD", np.inf)
    monkeypatch.setattr(fit, "TIME_OF_A_HEAD", 1000)
    result = mpcache.fit(stripes, "out", time_limit=30, **tiny.DEEP)
    assert [values.shape for values in errors.values()] == [(32,), (32,)]
    assert (Path(result["run"]).name == "mp") == favours_mp
