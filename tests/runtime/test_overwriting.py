"""--force replaces only what mpcache wrote, and nothing else loses a user's files either."""

import errno
import json
import shutil
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import onnx
import pytest
import tiny
import zarr

import mpcache
from mpcache import MpcacheError
from mpcache.runtime import files


def add_array(path, name):
    if path.suffix == ".zarr":
        zarr.open_group(path, mode="a").create_array(name, data=np.arange(3))
    else:
        with h5py.File(path, "a") as file:
            file[name] = np.arange(3)


def assert_refused(job, *arguments, match, **options):
    before = tiny.contents(Path())
    with pytest.raises(MpcacheError, match=match):
        job(*arguments, **options)
    assert tiny.contents(Path()) == before


@pytest.mark.parametrize("name", ["images", "tokens", "results"])
def test_another_tools_store_is_not_replaced(name, images, cache_path):
    add_array(cache_path, name)
    assert_refused(mpcache.extract, images, cache_path, force=True, match="not a cache", **tiny.OPTIONS)


@pytest.mark.parametrize("name", ["clusters", "images/clusters", "backbone/clusters"])
def test_a_users_array_inside_a_cache_is_named(name, images, cache_path):
    mpcache.extract(images, cache_path, **tiny.OPTIONS)
    add_array(cache_path, name)
    assert_refused(mpcache.extract, images, cache_path, force=True, match=f"holds {name}", **tiny.OPTIONS)


@pytest.mark.parametrize("name", [".git/HEAD", "tokens/notes.txt"])
def test_a_users_file_inside_a_zarr_cache_is_named(name, images, cache):
    copy = shutil.copytree(cache, Path("c.zarr"))
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_text("precious")
    assert_refused(mpcache.extract, images, copy, force=True, match=f"holds {name}", **tiny.OPTIONS)
    (copy / name).rename(copy / ".DS_Store")
    assert mpcache.extract(images, copy, force=True, **tiny.OPTIONS)["reused"] == 0


def test_compacting_and_updating_lose_nothing_of_the_users(flat_images):
    for path in map(Path, ("c.h5", "c.zarr")):
        mpcache.extract(flat_images, path, **tiny.OPTIONS)
        add_array(path, "clusters")
    zarr.open_group("c.zarr", mode="a").attrs["owner"] = "me"
    tiny.save(tiny.picture(99), flat_images / "red/new.png")
    for path in map(Path, ("c.h5", "c.zarr")):
        assert mpcache.extract(flat_images, path, **tiny.OPTIONS)["extracted"] == 1
    assert_refused(mpcache.compact, "c.h5", match="holds clusters.*compacting would delete")
    mpcache.compact("c.zarr")
    assert zarr.open_group("c.zarr", mode="r").attrs["owner"] == "me"
    assert all(tiny.stock(Path(name), "clusters").tolist() == [0, 1, 2] for name in ("c.h5", "c.zarr"))


@pytest.mark.parametrize(
    ("job", "options", "name"),
    [
        (mpcache.probe, {"head": "knn"}, "run.json"),
        (mpcache.probe, {"head": "knn", "seeds": 2}, "series.json"),
        (mpcache.compare, {"heads": "knn"}, "results.json"),
    ],
)
def test_another_tools_folder_with_our_file_names_is_not_replaced(job, options, name, cache):
    Path("out").mkdir()
    Path("out", name).write_text('{"results": [{"seeds": [{"run": "a"}]}]}')
    Path("out/report.html").write_text("precious")
    assert_refused(job, cache, "out", force=True, match="not a|no series", **options)


def test_every_file_that_stands_in_the_way_of_a_run_is_named(run, cache):
    shutil.copytree(run, "run")
    Path("run/plots").mkdir()
    for name in ("run/plots/a.png", "run/notes.txt"):
        Path(name).write_text("precious")
    assert_refused(mpcache.probe, cache, "run", force=True, match=r"holds notes\.txt, plots/a\.png")


def test_a_file_that_is_put_into_a_run_during_training_is_kept(run, cache, monkeypatch):
    shutil.copytree(run, "run")
    monkeypatch.setattr("mpcache.report.documents.page", lambda *_: Path("run/notes.txt").touch() or b"")
    with pytest.raises(MpcacheError, match=r"holds notes\.txt"):
        mpcache.probe(cache, "run", head="knn", force=True)
    assert Path("run/notes.txt").exists()


def test_a_file_beside_saved_epochs_is_kept(images, shortcuts):
    options = tiny.OPTIONS | {"head": "gap", "epochs": 2}
    with tiny.stopped_after_a_save():
        mpcache.probe(images, "run", **options)
    Path("run.unfinished/notes.txt").write_text("precious")
    assert_refused(mpcache.probe, images, "run", force=True, seed=1, match=r"holds notes\.txt", **options)
    mpcache.probe(images, "run", **options)
    assert tiny.contents(Path("run.unfinished")) == {"notes.txt": b"precious"}


def test_other_models_weights_and_pages_are_not_replaced(run, model, cache):
    other = onnx.load(model)
    del other.metadata_props[:]
    onnx.save(other, "other.onnx")
    shutil.copy(model, "own.onnx")
    for name in ("own.onnx.data", "page.html"):
        Path(name).write_text("precious")
    assert_refused(mpcache.export_onnx, run, "other.onnx", force=True, match="not a model that mpcache")
    assert_refused(mpcache.export_onnx, run, "own.onnx", force=True, match=r"own\.onnx\.data is not")
    assert_refused(mpcache.recall, cache, "page.html", force=True, match="not a report that mpcache")


def test_results_and_series_have_a_format_version_and_newer_ones_are_left_alone(cache):
    jobs = {
        "series/series.json": lambda: mpcache.probe(cache, "series", head="knn", seeds=2, force=True),
        "comparison/results.json": lambda: mpcache.compare(cache, "comparison", heads="knn", force=True),
    }
    for name, job in jobs.items():
        job()
        record = json.loads(Path(name).read_text())
        assert record.pop("format_version") == 1
        Path(name).write_text(json.dumps(record))  # as the first release wrote it
        Path(name).with_name(".mpcache.json").unlink()
        job()
        Path(name).write_text(json.dumps(record | {"format_version": 2}))
        assert_refused(job, match="format version 2")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_warning(code, caplog):
    with mock.patch("fcntl.flock", side_effect=OSError(code, "no")), files.sole_writer(Path("out")):
        assert "has no file locks" in caplog.text
    assert not list(Path().iterdir())


def test_an_update_refuses_to_drop_a_users_column_which_is_no_damage(flat_images, cache_path):
    mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
    add_array(cache_path, "images/quality")
    assert mpcache.verify(cache_path)["ok"]
    tiny.save(tiny.picture(99), flat_images / "red/new.png")
    assert_refused(
        mpcache.extract, flat_images, cache_path, match="holds images/quality.*an update would delete"
    )


def test_a_users_attribute_on_one_of_our_arrays_is_named(images, cache_path):
    mpcache.extract(images, cache_path, **tiny.OPTIONS)
    if cache_path.suffix == ".zarr":
        zarr.open_array(cache_path / "summary", mode="r+").attrs["note"] = "mine"
    else:
        with h5py.File(cache_path, "a") as file:
            file["summary"].attrs["note"] = "mine"
    assert_refused(mpcache.extract, images, cache_path, force=True, match="attribute note", **tiny.OPTIONS)


@pytest.mark.parametrize(
    "address", ["s3://bucket/c.h5", "s3://key:secret@bucket/c.zarr", "https://example.com/c.zarr"]
)
def test_an_address_is_refused(address, images, cache):
    for job in (
        lambda: mpcache.extract(images, address, **tiny.OPTIONS),
        lambda: mpcache.probe(cache, Path(address)),
        lambda: mpcache.info(address),
    ):
        with pytest.raises(MpcacheError, match="is an address") as refusal:
            job()
        assert "secret" not in str(refusal.value)
    assert not list(Path().iterdir())
