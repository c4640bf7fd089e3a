"""Caching images without labels, and scoring a cache."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import mpcache
from mpcache import MpcacheError


def test_a_cache_is_scored_without_images_or_a_backbone(run, flat_images, cache_path, cli, monkeypatch):
    wanted = mpcache.predict(run, flat_images)
    result = cli("extract", flat_images, "-o", cache_path, "--unlabelled", *tiny.FLAGS, "--json")
    assert (result["images"], result["classes"], result["splits"], result["warnings"]) == (30, [], {}, [])
    assert "30" in cli("info", cache_path).stdout
    assert mpcache.verify(cache_path)["ok"]
    shutil.rmtree(flat_images)
    monkeypatch.setattr("mpcache.backbones.backbone.Backbone.__init__", None)
    found = mpcache.predict(run, cache_path)
    assert found["predictions"][0]["path"] == "blue/0000.png"
    np.testing.assert_allclose(tiny.probabilities(found), tiny.probabilities(wanted), atol=2e-3)


def test_an_unlabelled_cache_follows_its_folder_and_can_get_labels(flat_images):
    mpcache.extract(flat_images, "c.h5", unlabelled=True, **tiny.OPTIONS)
    for job in (mpcache.probe, mpcache.compare, mpcache.recall, mpcache.fit):
        with pytest.raises(MpcacheError, match="has no labels"):
            job("c.h5")
    tiny.save(tiny.picture(99), flat_images / "red/new.png")
    result = mpcache.extract(flat_images := flat_images.rename("moved"), "c.h5")
    assert (result["extracted"], result["classes"]) == (1, [])
    result = mpcache.extract(flat_images, "c.h5", unlabelled=False)
    assert (result["extracted"], result["classes"]) == (0, list(tiny.COLOURS))
    with pytest.raises(MpcacheError, match="would drop"):
        mpcache.extract(flat_images, "c.h5", unlabelled=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"img_size": 32}, "other features"),
        ({"crop_pct": 0.5}, "other features"),
        ({"summary_only": True}, "--summary-only"),
    ],
)
def test_other_features_are_refused(run, flat_images, options, message):
    mpcache.extract(flat_images, "c.h5", unlabelled=True, **tiny.OPTIONS | options)
    with pytest.raises(MpcacheError, match=message):
        mpcache.predict(run, "c.h5", "p.csv")
    assert not Path("p.csv").exists()


def test_a_tuned_run_needs_its_block(images, model, cache, shortcuts):
    mpcache.probe(images, "run", tune="lora", from_block=2, cache_dir="caches", epochs=1, **tiny.DEEP)
    mpcache.extract(images / "test", "c.h5", unlabelled=True, **tiny.DEEP)
    with pytest.raises(MpcacheError, match="--blocks 2"):
        mpcache.predict("run", "c.h5")
    mpcache.extract(images / "test", "c.h5", blocks=2)
    found, wanted = (
        tiny.probabilities(mpcache.predict("run", source)) for source in ("c.h5", images / "test")
    )
    np.testing.assert_allclose(found, wanted, atol=2e-3)
    with pytest.raises(MpcacheError, match="starts from images"):
        mpcache.predict(model, cache)
