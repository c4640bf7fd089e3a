"""The settings that are chosen from the images, and `--like`."""

from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image

import mpcache
from mpcache import MpcacheError
from mpcache.data.images.loader import Loader

pytestmark = pytest.mark.usefixtures("shortcuts")


def frames(root, columns, count=20, first=0):
    """Wide frames whose class is the colour of these columns. The others have a random colour."""
    random = np.random.default_rng(first)
    for number in range(first, first + 2 * count):
        name = ("red", "blue")[number % 2]
        pixels = np.full((40, 120, 3), 128.0)
        if columns.start:
            pixels[:, :40] = random.integers(0, 256, 3)
            pixels[:, 80:] = random.integers(0, 256, 3)
        pixels[:, columns] = tiny.COLOURS[name]
        pixels += random.normal(0, 10, pixels.shape)
        tiny.save(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), Path(root, name, f"{number}.png"))
    return root


def preprocessing(path):
    return mpcache.info(path)["backbone"]["preprocessing"]


@pytest.mark.parametrize("source", ["data", "c.h5"])
def test_evidence_at_the_side_keeps_the_whole_frame(source):
    mpcache.extract(frames("data", slice(0, 25)), "c.h5", **tiny.OPTIONS)
    result = mpcache.probe(source, "run", head="linear", **(tiny.OPTIONS if source == "data" else {}))
    assert result["metrics"]["val"]["top1"] == 1
    assert (preprocessing("run")["resize_mode"], preprocessing("run")["resize"]) == ("squash", 64)


def test_clutter_at_the_sides_gives_the_crop_and_that_is_chosen_once(caplog):
    with caplog.at_level("INFO", "mpcache"):
        mpcache.extract(frames("data", slice(55, 65)), "c.h5", **tiny.OPTIONS)
        again = mpcache.extract(frames("data", slice(0, 25), count=60, first=100), "c.h5")
    assert preprocessing("c.h5")["resize_mode"] == "shortest"
    assert (again["reused"], caplog.text.count("Framing:")) == (40, 1)


def test_a_flag_skips_the_pilot(caplog):
    with caplog.at_level("INFO", "mpcache"):
        mpcache.extract(frames("data", slice(0, 25)), "c.h5", resize_mode="shortest", **tiny.OPTIONS)
    assert preprocessing("c.h5")["resize_mode"] == "shortest"
    assert "Framing:" not in caplog.text


@pytest.mark.parametrize("like", ["run", "c.h5"])
def test_an_unlabelled_cache_that_is_like_a_model_matches_it(like):
    mpcache.extract(frames("data", slice(55, 65)), "c.h5", blocks=2, **tiny.DEEP)
    mpcache.probe("c.h5", "run", head="linear", blocks=2)
    mpcache.extract(
        frames("new", slice(55, 65), 3, 100), "new.h5", unlabelled=True, like=like, precision="fp32"
    )
    of_cache = tiny.probabilities(mpcache.predict("run", "new.h5"))
    np.testing.assert_allclose(of_cache, tiny.probabilities(mpcache.predict("run", "new")), atol=5e-3)
    with pytest.raises(MpcacheError, match="--like takes --img-size"):
        mpcache.extract("new", "other.h5", like=like, img_size=32)


@pytest.mark.parametrize("flip", [None, True])
def test_nothing_is_mirrored_unless_that_is_asked_for(flip, monkeypatch):
    """Red lies left of blue in every image, and so in every view."""
    for number in range(24):
        pixels = np.hstack([tiny.picture(number, colour, (32, 64)) for colour in ("red", "blue")])
        tiny.save(Image.fromarray(pixels), Path("data", "ab"[number % 2], f"{number}.png"))
    load = Loader.load
    seen = []

    def noting(*arguments, **keywords):
        loaded = load(*arguments, **keywords)
        seen.extend(loaded.pixels.copy())
        return loaded

    monkeypatch.setattr(Loader, "load", noting)
    for job in (
        lambda: mpcache.extract("data", "c.h5", views=1, flip=flip, **tiny.OPTIONS),
        lambda: mpcache.probe("c.h5", "run", tune="bias", epochs=1, flip=flip, workers=0),
    ):
        seen.clear()
        job()
        assert any(image[:, 0, 0].mean() + 50 < image[:, -1, 0].mean() for image in seen) == bool(flip)
