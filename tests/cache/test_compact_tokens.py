"""Caches whose tokens are integers on their principal axes."""

import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import tiny
from sklearn.decomposition import PCA

import mpcache
from mpcache import MpcacheError
from mpcache.heads import HEADS
from mpcache.study import study

WIDE = tiny.OPTIONS | {"backbone_args": {"depth": 3, "embed_dim": 192}}
pytestmark = pytest.mark.usefixtures("shortcuts")


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    root = tiny.stripes(tmp_path_factory.mktemp("wide") / "stripes", {"train": 8, "val": 3, "test": 3})
    (root / "table.csv").unlink()
    for dtype in ("compact", "float32"):
        mpcache.extract(root, root.with_name(f"{dtype}.zarr"), dtype=dtype, blocks=[1, 2], **WIDE)
    return root


@pytest.fixture
def compact(stripes):
    return stripes.with_name("compact.zarr")


@pytest.fixture
def whole(stripes):
    return stripes.with_name("float32.zarr")


def test_stock_libraries_read_the_principal_components(stripes, whole, cache_path):
    mpcache.extract(stripes, cache_path, dtype="compact", **WIDE)
    tokens = tiny.stock(whole, "tokens")
    training = tokens[tiny.stock(whole, "images/row")[tiny.stock(whole, "images/split") == "train"]]
    oracle = PCA(64, svd_solver="full").fit(training.reshape(-1, 192))
    wanted = oracle.inverse_transform(oracle.transform(tokens.reshape(-1, 192))).reshape(tokens.shape)
    integers, scales, axes, mean = (
        tiny.stock(cache_path, name) for name in ("tokens", "scales", "axes/last", "means/last")
    )
    assert (integers.dtype, integers.shape[2]) == (np.int8, 64)
    assert tiny.relative_error(integers * scales[:, :, None] @ axes.T + mean, wanted) < 0.02
    np.testing.assert_array_equal(tiny.stock(cache_path, "summary"), tiny.stock(whole, "summary"))
    assert mpcache.verify(cache_path)["ok"]


def test_the_axes_stay_through_updates_and_compacting(stripes, cache_path):
    images = shutil.copytree(stripes, Path("images"))
    mpcache.extract(images, cache_path, dtype="compact", **WIDE)
    axes = tiny.stock(cache_path, "axes/last")
    before = tiny.features(cache_path)
    min(images.glob("train/*/*")).unlink()
    tiny.save(tiny.picture(5), images / "train/000/new.png")
    mpcache.extract(images, cache_path, blocks=[1], **tiny.ON_CPU)
    mpcache.compact(cache_path)
    np.testing.assert_array_equal(tiny.stock(cache_path, "axes/last"), axes)
    after = tiny.features(cache_path)
    assert all(np.array_equal(before[path], after[path]) for path in before.keys() & after.keys())
    assert tiny.stock(cache_path, "blocks/1").dtype == np.int8
    mpcache.extract(images, cache_path, force=True, dtype="compact", **WIDE)
    assert not np.array_equal(tiny.stock(cache_path, "axes/last"), axes)


@pytest.mark.parametrize(
    ("head", "blocks"), [*((name, None) for name in HEADS), ("mp", [1, 3]), ("ridge", [1, 2])]
)
def test_a_head_answers_alike_from_the_cache_and_from_images(head, blocks, stripes, compact, whole):
    result = mpcache.probe(compact, "run", head=head, blocks=blocks, **tiny.ON_CPU)
    assert mpcache.evaluate("run", compact)["metrics"] == result["metrics"]
    cached, computed, projected = (
        tiny.probabilities(mpcache.predict("run", source)) for source in (compact, stripes, whole)
    )
    np.testing.assert_allclose(projected, cached, atol=0.1)
    np.testing.assert_allclose(np.sort(computed, axis=0), np.sort(projected, axis=0), atol=1e-3)


def test_the_file_and_the_explanations_hold_the_projection(stripes, compact):
    mpcache.probe(compact, "run", blocks=3, **tiny.ON_CPU)
    assert tiny.weights("run")["projection.weight"].shape[1] == 64
    image = min(stripes.glob("test/*/*"))
    wanted = tiny.probabilities(mpcache.predict("run", image, explain="why"))
    mpcache.export_onnx("run", "whole.onnx", device="cpu")
    np.testing.assert_allclose(tiny.probabilities(mpcache.predict("whole.onnx", image)), wanted, atol=1e-4)
    mpcache.export_onnx("run", "head.onnx", head_only=True, device="cpu")
    assert mpcache.evaluate("head.onnx", compact)["metrics"] == mpcache.evaluate("run", compact)["metrics"]


def test_other_axes_are_refused_unless_the_cache_is_made_like_the_run(stripes, compact, whole):
    mpcache.probe(compact, "narrow", blocks=[2, 3], **tiny.ON_CPU)
    mpcache.probe(whole, "wide", blocks=3, **tiny.ON_CPU)
    mpcache.extract(stripes / "test", "other.zarr", dtype="compact", blocks=[2], **WIDE)
    for run, cache in (("narrow", "other.zarr"), ("wide", compact)):
        with pytest.raises(MpcacheError, match="lacks some of the axes"):
            mpcache.predict(run, cache)
    mpcache.extract(stripes / "test", "like.zarr", like="narrow", dtype="compact", unlabelled=True)
    found, wanted = (
        tiny.probabilities(mpcache.predict("narrow", s)) for s in ("like.zarr", stripes / "test")
    )
    np.testing.assert_allclose(found, wanted, atol=0.1)


def test_tuning_needs_whole_tokens(compact):
    with pytest.raises(MpcacheError, match="only heads can read its blocks"):
        mpcache.probe(compact, "run", tune="lora", from_block=2)
    mpcache.probe(compact, "run", blocks=3, **tiny.ON_CPU)
    with pytest.raises(MpcacheError, match="reads compact tokens"):
        mpcache.probe(compact, "continued", tune="lora", init="run")
    mpcache.probe(compact, "live", tune="bias", epochs=1, workers=0, **tiny.ON_CPU)
    assert tiny.weights("live")["projection.weight"].shape[1] == 192


def test_a_small_disk_makes_fit_compact_and_extract_say_so(stripes, monkeypatch):
    def blend(leader, rows, *_):
        named = {row.run.path.name: row for row in rows}
        return {named["mp-block2"]: 0.5, named["ridge"]: 0.5}

    usage = namedtuple("Usage", "free")
    monkeypatch.setattr(study, "choose_blend", blend)
    monkeypatch.setattr("mpcache.study.fit.tuning_candidates", lambda *_: [])
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage(100_000))
        with pytest.raises(MpcacheError, match="--dtype compact"):
            mpcache.extract(stripes, "c.zarr", **WIDE)
    monkeypatch.setattr("mpcache.study.planning.DISK_FRACTION", 700_000 / shutil.disk_usage(".").free)
    result = mpcache.fit(stripes, "fit", **WIDE)
    facts = mpcache.info("fit/cache.zarr")
    assert (facts["dtype"], facts["blocks"]) == ("compact", [2])
    assert mpcache.evaluate("fit/model.onnx", stripes)["metrics"]["test"] == result["metrics"]["test"]
