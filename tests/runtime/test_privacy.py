"""What people pass on holds none of their pixels, and none of their absolute paths."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.export import exporter


def leaks(path, pixels):
    """Whether a file there holds a row of one of these cropped images."""
    return any(image[30].tobytes() in content for content in tiny.contents(path).values() for image in pixels)


def test_no_pixels_are_stored(images, cache, run):
    files = sorted(images.rglob("*.png"))
    estimator = mpcache.MomentProbeClassifier(**tiny.BACKBONE, head="linear", device="cpu")
    Path("pickle").write_bytes(pickle.dumps(estimator.fit(files, [file.parent.name for file in files])))
    pixels = mpcache.load(run).preprocess(files)
    np.save("control.npy", pixels[:1])
    assert leaks(Path("control.npy"), pixels)
    assert not any(leaks(path, pixels) for path in (cache, run, Path("pickle")))


@pytest.mark.parametrize("name", ["cache.zarr", "cache.h5"])
def test_compact_removes_the_pixels_that_an_earlier_release_stored(name):
    cache = shutil.copytree(tiny.REPOSITORY / "tests/fixtures/v1", Path("v1")) / name
    image = tiny.stock(cache, "images/samples")[0].tobytes()
    mpcache.compact(cache)
    assert not tiny.stock(cache, "images/samples").size
    assert not any(image in content for content in tiny.contents(cache).values())


def test_runs_reports_and_models_name_no_absolute_path(tmp_path, monkeypatch):
    home = tmp_path / "secret"
    images = tiny.split_folders(home / "photos")
    shutil.copy(images / "train/red/0026.png", images / "test/red/copy.png")  # for a warning
    monkeypatch.setattr("mpcache.study.fit.tuning_candidates", lambda *_: [])
    mpcache.fit(images, home / "fit", **tiny.OPTIONS)
    cache = home / "fit/cache.zarr"
    mpcache.probe(images, home / "live", tune="bias", epochs=1, init=home / "fit/runs/mp", **tiny.OPTIONS)
    mpcache.probe(cache, home / "series", head="knn", seeds=2)
    mpcache.compare([home / "live", home / "fit"], home / "compared")
    mpcache.audit(cache, home / "audit")
    mpcache.predict(home / "fit", images / "val/red/1010.png", explain=home / "why")
    named = [name for name, content in tiny.contents(home).items() if bytes(tmp_path) in content]
    assert [name for name in named if "cache.zarr" not in name] == []


def test_a_run_finds_its_source_again_from_another_folder(images, tmp_path, monkeypatch, caplog):
    mpcache.probe(images, tmp_path / "run", head="linear", **tiny.OPTIONS)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with caplog.at_level("INFO", "mpcache"):
        mpcache.export_onnx(tmp_path / "run", device="cpu")
    assert "made-up" not in caplog.text


@pytest.mark.parametrize(
    "fault",
    [lambda images: images.flip(3), lambda images: images.transpose(1, 2), lambda images: images // 8 * 7],
    ids=["channel order", "layout", "normalisation"],
)
def test_without_the_images_the_check_still_catches_a_wrong_input(fault, flat_images, monkeypatch, caplog):
    mpcache.probe(flat_images, "run", head="linear", **tiny.OPTIONS)
    shutil.rmtree(flat_images)
    reference = exporter.Reference.of

    def of_other_inputs(model, inputs):
        return reference(model, {"images": fault(inputs["images"])})._replace(inputs=inputs)

    monkeypatch.setattr(exporter.Reference, "of", of_other_inputs)
    with caplog.at_level("INFO", "mpcache"), pytest.raises(MpcacheError, match="differ"):
        mpcache.export_onnx("run", device="cpu")
    assert "made-up" in caplog.text


def test_paths_of_other_machines_in_a_table_are_not_reported(flat_images):
    rows = [f"{path.relative_to(flat_images)},{path.parent.name}" for path in flat_images.rglob("*.png")]
    missing = [r"C:\Users\alice\x.jpg,red", r"\\nas\alice\y.jpg,red", "/home/alice/My Photos/z.jpg,red"]
    (flat_images / "t.csv").write_text("\n".join(["path,label", *rows, *missing]))
    mpcache.probe(flat_images / "t.csv", "run", head="knn", **tiny.OPTIONS)
    assert all(name in Path("run/results.json").read_text() for name in ("x.jpg", "y.jpg", "z.jpg"))
    assert not any(b"alice" in content for content in tiny.contents(Path("run")).values())
