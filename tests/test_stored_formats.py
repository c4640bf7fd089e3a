"""Files of each format version must keep opening. Add fixtures for a new version; never remake old ones."""

import json
import re
import shutil

import numpy as np
import pytest
import tiny

import mpcache

FIXTURES = tiny.REPOSITORY / "tests/fixtures/v1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("name", ["cache.zarr", "cache.h5"])
def test_a_version_1_cache_verifies_trains_and_grows(name, tmp_path):
    copy = shutil.copytree(FIXTURES, tmp_path / "v1")
    assert mpcache.verify(copy / name)["ok"]
    assert mpcache.info(copy / name)["splits"] == {"train": 6, "val": 3}
    metrics = mpcache.evaluate(copy / "run", copy / name)["metrics"]
    assert metrics["val"].items() >= EXPECTED["metrics"]["val"].items()
    assert mpcache.probe(copy / name, epochs=1)["metrics"].keys() == {"val"}
    tiny.save(tiny.picture(99), copy / "images/red/new.png")
    result = mpcache.extract(
        copy / "images", copy / name, weights=copy / "weights.safetensors", **EXPECTED[name]
    )
    assert (result["reused"], result["extracted"]) == (9, 1)


def test_a_version_1_run_predicts_the_same():
    found = tiny.probabilities(mpcache.predict(FIXTURES / "run", FIXTURES / "images", device="cpu"))
    np.testing.assert_allclose(found, EXPECTED["probabilities"], atol=1e-4)


def test_the_documented_way_to_read_a_cache(cache, tmp_path):
    shutil.copytree(cache, tmp_path / "photos.zarr")
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (tiny.REPOSITORY / "docs/cache-format.md").read_text(), re.S)[1],
        names,
    )
    assert np.array_equal(names["tokens"], tiny.features(cache)[names["paths"][0]])
