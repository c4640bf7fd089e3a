"""Large JPEGs are decoded at a reduced scale, but only for caches and models that were made that way."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny
from PIL import Image

import mpcache
from mpcache.cache.reader import Cache
from mpcache.data.images import resizing
from mpcache.data.images.loader import augment, fit
from mpcache.runs.run import Run

OLD = tiny.REPOSITORY / "tests/fixtures/v1"
LARGE, AT_THE_LIMIT = (2400, 1700), (1000, 1000)


def photo(path, size, **options):
    return tiny.save(tiny.picture(0, size=(300, 200)).resize(size, Image.Resampling.NEAREST), path, **options)


def has_features_of(cache, path, image):
    """Whether the cache gives the file the same features as a lossless copy of `image`."""
    copy = tiny.save(image, path.with_name("copy.png"))
    root = path.parents[1]
    mpcache.extract(root, cache)
    found = tiny.features(cache, "summary")
    return tiny.relative_error(*(found[str(file.relative_to(root))] for file in (path, copy))) < 1e-5


@pytest.mark.parametrize(("size", "scale"), [(LARGE, 8), (AT_THE_LIMIT, 1)])
def test_a_new_cache_reduces_only_large_jpegs(size, scale, flat_images):
    path = photo(flat_images / "red/photo.jpg", size)
    mpcache.extract(flat_images, "c.h5", **tiny.OPTIONS)
    image = Image.open(path)
    image.draft(None, (size[0] // scale, size[1] // scale))
    assert image.width == size[0] // scale
    assert has_features_of(Path("c.h5"), path, image)
    assert has_features_of(Path("c.h5"), path, Image.open(path)) == (scale == 1)


def test_an_older_cache_and_its_models_keep_the_full_scale():
    old = shutil.copytree(OLD, Path("v1"))
    path = photo(old / "images/red/photo.jpg", LARGE)
    assert has_features_of(old / "cache.h5", path, Image.open(path))
    mpcache.probe(old / "cache.h5", "run", head="linear")
    mpcache.export_onnx("run", device="cpu")
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load("run.onnx").metadata_props}
    assert not {"reduce_jpeg_above", "fast_resize"} & metadata["preprocessing"].keys()
    for model in ("run", "run.onnx"):
        of_photo, of_copy = tiny.probabilities(mpcache.predict(model, [path, path.with_name("copy.png")]))
        np.testing.assert_allclose(of_photo, of_copy, atol=1e-6)


def test_the_serving_snippet_reduces_as_mpcache_does(cache, model):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = photo(Path("photo.jpg").resolve(), LARGE, exif=exif)
    catalog = Cache(cache).catalog
    rule = catalog.layout.backbone.preprocessing
    ours = catalog.dataset.reader.decode(str(path), rule).image
    assert ours.size == (213, 300)
    assert np.array_equal(
        tiny.documented_server(model).pixels(path), fit(ours, replace(rule, fast_resize=False))
    )


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_the_fast_resize_is_within_a_grey_level_of_pillows(interpolation, run):
    rule = replace(Run.load(run).backbone.preprocessing, interpolation=interpolation)
    plain = replace(rule, fast_resize=False)
    assert rule.fast_resize
    random = np.random.default_rng(0)
    differences = []
    for seed in range(30):
        image = tiny.picture(seed, size=random.integers(60, 400, 2).tolist())
        for view in (fit, partial(augment, seed=seed)):
            differences.append(np.abs(view(image, rule).astype(int) - view(image, plain)))
    assert np.max(differences) == (1 if resizing.HAS_RESIZER else 0)
    assert np.mean(differences) < 0.05
