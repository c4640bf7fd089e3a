"""`fit` loses nothing: neither the model that it supersedes, nor what the user has put in its folder."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.study import fit, study


@pytest.fixture(autouse=True)
def _only_heads(monkeypatch, no_export):
    monkeypatch.setattr(fit, "tuning_candidates", lambda *_: [])


@pytest.fixture
def first(flat_images):
    return mpcache.fit(flat_images, "out", **tiny.OPTIONS)


def test_a_changed_label_keeps_the_earlier_model_and_the_users_copies(first, flat_images):
    assert first["previous"] is None
    shutil.copytree(first["run"], "out/runs/SHIPPED")
    kept = {name: Path("out", name).read_bytes() for name in ("model.onnx", "report.html")}
    run = tiny.contents(Path(first["run"]))
    (flat_images / "red/0022.png").rename(flat_images / "blue/moved.png")
    second = mpcache.fit(flat_images, "out")
    previous = Path(second["previous"])
    assert {name: (previous / name).read_bytes() for name in kept} == kept
    assert tiny.contents(previous / "runs" / Path(first["run"]).name) == run
    assert tiny.contents(Path("out/runs/SHIPPED")) == run
    assert Path("out/model.onnx").read_bytes() != kept["model.onnx"]
    assert mpcache.info(previous)["metrics"] == first["metrics"]
    assert mpcache.fit(flat_images, "out")["previous"] is None


def test_other_classes_are_announced(first, flat_images):
    (flat_images / "red").rename(flat_images / "amber")
    warnings = " ".join(mpcache.fit(flat_images, "out")["warnings"])
    assert "adds amber and lacks red and has blue, green in another order" in warnings


def test_an_edited_model_is_kept(first, flat_images):
    Path("out/model.onnx").write_bytes(b"edited")
    assert Path(mpcache.fit(flat_images, "out")["previous"], "model.onnx").read_bytes() == b"edited"


def test_an_unrelated_cache_does_not_replace_a_fit(flat_images):
    mpcache.extract(flat_images, "a/photos.h5", **tiny.OPTIONS)
    mpcache.extract(tiny.class_folders(Path("other"), 10, 500), "b/photos.h5", **tiny.OPTIONS)
    mpcache.fit("a/photos.h5")
    before = tiny.contents(Path("photos-fit"))
    with pytest.raises(MpcacheError, match="a fit on other images"):
        mpcache.fit("b/photos.h5")
    assert tiny.contents(Path("photos-fit")) == before


def test_a_stopped_fit_with_force_resumes(first, flat_images, caplog):
    add = study.Study.add

    def stopping_at_ridge(self, candidate):
        if candidate.name == "ridge":
            raise KeyboardInterrupt
        return add(self, candidate)

    options = tiny.OPTIONS | {"img_size": 32, "force": True}
    with mock.patch.object(study.Study, "add", stopping_at_ridge), pytest.raises(KeyboardInterrupt):
        mpcache.fit(flat_images, "out", **options)
    assert mpcache.info("out")["metrics"] == first["metrics"]
    with caplog.at_level("INFO", "mpcache"):
        result = mpcache.fit(flat_images, "out", **options)
    assert "for 0 images" in caplog.text
    started = [line for line in caplog.messages if line.startswith("Starting") and "refit" not in line]
    assert started == ["Starting ridge."]
    assert mpcache.info("out")["backbone"]["preprocessing"]["crop"] == 32
    assert mpcache.info(result["previous"])["backbone"]["preprocessing"]["crop"] == 64


def test_a_fit_folder_is_a_model(first, flat_images):
    assert mpcache.evaluate("out", "out/cache.zarr")["metrics"]["val"] == first["metrics"]["val"]
    rows = [(tiny.picture(99, colour), colour) for colour in tiny.COLOURS]
    assert mpcache.evaluate("out", rows)["metrics"]["test"]["top1"] == 1
    assert mpcache.load("out").predict(tiny.picture(99))[0]["label"] == "red"


def test_a_fit_folder_of_version_2_opens_and_is_kept_by_the_next_fit():
    shutil.unpack_archive(tiny.REPOSITORY / "tests/fixtures/v2/fit.zip", ".")
    images = tiny.REPOSITORY / "tests/fixtures/v1/images"
    wanted = tiny.probabilities(mpcache.predict("fit/model.onnx", images))
    assert tiny.probabilities(mpcache.predict("fit", images)) == pytest.approx(wanted, abs=1e-4)
    runs = tiny.contents(Path("fit/runs"))
    previous = mpcache.fit(images, "fit")["previous"]
    assert tiny.contents(Path(previous, "runs")) == runs
    assert tiny.probabilities(mpcache.predict(previous, images)) == pytest.approx(wanted, abs=1e-4)
