"""Files of each format version must keep opening. Add fixtures for a new version; never remake old ones."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import mpcache

FIXTURES = tiny.REPOSITORY / "tests/fixtures/v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
FIXTURES_V2 = FIXTURES.with_name("v2")
EXPECTED_V2 = json.loads((FIXTURES_V2 / "expected.json").read_text())
FIXTURES_V3 = FIXTURES.with_name("v3")
EXPECTED_V3 = json.loads((FIXTURES_V3 / "expected.json").read_text())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A run of each head, tuning and task; the caches of the other tasks; and an ONNX file."""
    folder = tmp_path_factory.mktemp("v1")
    shutil.unpack_archive(FIXTURES / "models.zip", folder)
    return folder


@pytest.mark.parametrize("name", ["cache.zarr", "cache.h5"])
def test_a_version_1_cache_verifies_trains_and_grows(name, stored, tmp_path):
    copy = shutil.copytree(FIXTURES, tmp_path / "v1")
    assert mpcache.verify(copy / name)["ok"]
    assert mpcache.info(copy / name)["splits"] == {"train": 6, "val": 3}
    metrics = mpcache.evaluate(stored / "mp", copy / name)["metrics"]
    assert metrics["val"].items() >= EXPECTED["metrics"]["val"].items()
    assert mpcache.probe(copy / name, epochs=1)["metrics"].keys() == {"val"}
    tiny.save(tiny.picture(99), copy / "images/red/new.png")
    result = mpcache.extract(
        copy / "images", copy / name, weights=copy / "weights.safetensors", **EXPECTED[name]
    )
    assert (result["reused"], result["extracted"]) == (9, 1)


@pytest.mark.parametrize("name", ["cache.zarr", "cache.h5"])
def test_a_version_1_cache_grows_with_no_flags_and_is_known_to_force(name, tmp_path):
    copy = shutil.copytree(FIXTURES, tmp_path / "v1")
    tiny.save(tiny.picture(99), copy / "images/red/new.png")
    assert mpcache.extract(copy / "images", copy / name)["extracted"] == 1
    assert mpcache.extract(copy / "images", copy / name, force=True, **tiny.OPTIONS)["extracted"] == 10


@pytest.mark.parametrize("name", EXPECTED["outputs"])
def test_a_version_1_model_predicts_the_same(name, stored):
    [found] = mpcache.predict(stored / name, FIXTURES / "images/red/0.png", device="cpu")["predictions"]
    assert found.get("values", found.get("probabilities")) == pytest.approx(
        EXPECTED["outputs"][name], rel=1e-4, abs=1e-4
    )


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_a_version_1_cache_keeps_its_targets(task, stored):
    found = mpcache.evaluate(stored / task, stored / f"{task}.h5")["metrics"]["val"]
    assert found == pytest.approx(mpcache.info(stored / task)["metrics"]["val"], rel=1e-4)


def test_a_version_1_run_is_a_recipe_that_repeats_it(stored):
    again = mpcache.probe(FIXTURES / "cache.zarr", "again", recipe=stored / "mp", device="cpu")
    assert again["choices"] == pytest.approx(mpcache.info(stored / "mp")["choices"], rel=1e-4)


@pytest.fixture(scope="module")
def stored_v2(tmp_path_factory):
    """Caches with middle blocks, of version 1's images; runs that use them; and tuned EVA-02 and BEiT."""
    folder = tmp_path_factory.mktemp("v2")
    shutil.unpack_archive(FIXTURES_V2 / "files.zip", folder)
    return folder


@pytest.mark.parametrize("name", EXPECTED_V2["outputs"])
def test_a_version_2_model_predicts_the_same(name, stored_v2):
    assert json.loads((stored_v2 / name / "run.json").read_text())["format_version"] == 2
    [found] = mpcache.predict(stored_v2 / name, FIXTURES / "images/red/0.png", device="cpu")["predictions"]
    assert found["probabilities"] == pytest.approx(EXPECTED_V2["outputs"][name], abs=1e-4)


@pytest.mark.parametrize("name", ["cache.zarr", "cache.h5"])
def test_a_version_2_cache_verifies_trains_and_grows(name, stored_v2, tmp_path):
    copy, images = (
        shutil.copytree(stored_v2, tmp_path / "v2"),
        shutil.copytree(FIXTURES / "images", tmp_path / "images"),
    )
    assert mpcache.verify(copy / name)["ok"]
    assert mpcache.probe(copy / name, tune="lora", from_block=2, epochs=1)["mode"] == "cached"
    for run, metrics in EXPECTED_V2["metrics"].items() if name == "cache.zarr" else ():
        assert mpcache.evaluate(copy / run, copy / name)["metrics"] == metrics
    tiny.save(tiny.picture(99), images / "red/new.png")
    assert mpcache.extract(images, copy / name)["extracted"] == 1


@pytest.mark.parametrize("name", ["run", "model.onnx"])
def test_a_version_2_model_keeps_its_rules_for_pixels(name, tmp_path):
    """Its input is not square, and the photo is a large JPEG with a colour profile."""
    shutil.unpack_archive(FIXTURES_V2 / "pixels.zip", tmp_path)
    [found] = mpcache.predict(name, "photo.jpg", device="cpu")["predictions"]
    assert found["probabilities"] == pytest.approx(EXPECTED_V2["pixels"], abs=1e-3)


def test_a_version_2_cache_of_an_archive_is_updated(tmp_path):
    shutil.unpack_archive(FIXTURES_V2 / "pixels.zip", tmp_path)
    assert mpcache.verify("cache.h5")["ok"]
    result = mpcache.extract("images.zip", "cache.h5")
    assert (result["reused"], result["extracted"], result["warnings"]) == (9, 0, [])


@pytest.mark.parametrize("name", EXPECTED_V3["outputs"])
def test_a_version_3_model_predicts_the_same(name):
    """A fit's refitted blend with a tuning, its file, ridge shifted to a rare class, and a compact run."""
    shutil.unpack_archive(FIXTURES_V3 / "files.zip", ".")
    [found] = mpcache.predict(name, EXPECTED_V3["image"], device="cpu")["predictions"]
    wanted = EXPECTED_V3["outputs"][name]
    assert found["probabilities"] == pytest.approx(wanted["probabilities"], abs=1e-3)
    assert found["novelty"] == pytest.approx(wanted["novelty"], abs=0.02)


@pytest.mark.parametrize("name", ["fit/cache.zarr", "cache.h5"])
def test_a_version_3_cache_verifies_scores_and_grows(name):
    shutil.unpack_archive(FIXTURES_V3 / "files.zip", ".")
    assert mpcache.verify(name)["ok"]
    assert mpcache.evaluate("fit", name, split="test")["metrics"]["test"] == EXPECTED_V3["metrics"]
    tiny.save(tiny.picture(99), Path("images/train/000/new.png"))
    assert mpcache.extract("images", name)["extracted"] == 1


def test_a_version_3_cache_that_is_compact_and_partly_labelled():
    shutil.unpack_archive(FIXTURES_V3 / "files.zip", ".")
    facts = mpcache.info("compact.zarr")
    assert (facts["dtype"], facts["labelled"], facts["unlabelled"]) == ("compact", 20, 7)
    assert sum(tiny.column(Path("compact.zarr"), "chosen").values()) == 16
    cached, computed = (mpcache.predict("projected", source) for source in ("compact.zarr", "images/train"))
    found, wanted = (np.sort(tiny.probabilities(result), axis=0) for result in (cached, computed))
    np.testing.assert_allclose(found, wanted, atol=0.02)


def test_the_documented_way_to_read_a_cache(cache, tmp_path):
    shutil.copytree(cache, tmp_path / "photos.zarr")
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (tiny.REPOSITORY / "docs/cache-format.md").read_text(), re.S)[1],
        names,
    )
    assert np.array_equal(names["tokens"], tiny.features(cache)[names["paths"][0]])


@pytest.mark.parametrize(
    ("model", "source"), [("novelty", "unlabelled.h5"), ("text", "texts.csv"), ("text.onnx", "texts.csv")]
)
def test_novelty_an_unlabelled_cache_and_text_of_version_2(model, source):
    shutil.unpack_archive(FIXTURES_V2 / "novelty-and-text.zip", ".")
    found = mpcache.predict(model, source, device="cpu")["predictions"][0]
    wanted = json.loads(Path("expected.json").read_text())[model]
    assert found["probabilities"] == pytest.approx(wanted["probabilities"], abs=1e-4)
    assert found["novelty"] == pytest.approx(wanted["novelty"], abs=0.01)
