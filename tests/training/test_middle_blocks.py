"""Heads that read middle blocks, and tunings that start at one."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.cache.reader import Cache
from mpcache.model.opening import open_model

pytestmark = pytest.mark.usefixtures("shortcuts")
QUICK = {"epochs": 2, "device": "cpu", "precision": "fp32", "width": 32}


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    return tiny.stripes(tmp_path_factory.mktemp("blocks") / "stripes", {"train": 10, "val": 4, "test": 4})


@pytest.fixture(scope="module")
def deep(stripes):
    """An exact cache with the blocks 1 and 2 of 3."""
    path = stripes.with_suffix(tiny.SUFFIX)
    mpcache.extract(stripes, path, blocks=[1, 2], dtype="float32", **tiny.DEEP)
    return path


def family_cache(family, stripes, **options):
    mpcache.extract(stripes, "c.h5", **{"dtype": "float32"} | tiny.tunable(family) | options)
    return "c.h5"


def assert_cache_gives_the_same_outputs(run, cache):
    opened = Cache(Path(cache))
    model = open_model(Path(run), "cpu", "fp32")
    dataset = replace(opened.catalog.dataset, items=opened.catalog.dataset.split("val"))
    assert model.cache_problem(opened) is None
    of_cache = np.concatenate([outputs.values for _, outputs in model.outputs(dataset, opened)])
    of_images = np.concatenate([outputs.values for _, outputs in model.outputs(dataset)])
    assert of_images.std() > 0
    assert tiny.relative_error(of_cache, of_images) < 1e-3


@pytest.mark.parametrize(
    ("family", "blocks", "pool"),
    [
        *((family, [1], 1) for family in ("vit", "eva", "beit", "swin", "convnext", "resnet")),
        ("vit", [1, 2], 1),
        ("eva", [1, 2], 2),
        ("swin", [1, 2], 1),
        ("resnet", [1, 3], 3),
    ],
)
def test_a_head_gets_the_same_features_from_the_cache_as_from_images(family, blocks, pool, stripes):
    cache = family_cache(family, stripes, blocks=blocks, pool=pool)
    result = mpcache.probe(cache, "run", blocks=blocks, train_tokens=2, **QUICK)
    assert result["blocks"] == blocks
    assert_cache_gives_the_same_outputs("run", cache)


def test_the_export_drops_the_blocks_that_no_head_reads(deep, stripes):
    layers = []
    for blocks in ([1], [1, 3]):
        result = mpcache.probe(deep, "run", blocks=blocks, force=True, **QUICK)
        mpcache.export_onnx("run", "model.onnx", force=True)
        assert mpcache.evaluate("model.onnx", stripes)["metrics"] == result["metrics"]
        layers.append(sum(node.op_type == "Softmax" for node in onnx.load("model.onnx").graph.node))
    assert layers[1] - layers[0] == 2  # one for each attention
    with pytest.raises(MpcacheError, match="Leave out --head-only"):
        mpcache.export_onnx("run", "head.onnx", head_only=True)


def test_the_last_block_is_the_ordinary_head(deep, stripes):
    mpcache.extract(stripes, "plain.h5", dtype="float32", **tiny.DEEP)
    for name, source, blocks in [("a", "plain.h5", None), ("b", "plain.h5", 3), ("c", deep, 3)]:
        assert mpcache.probe(source, name, blocks=blocks, **QUICK)["blocks"] == []
        assert tiny.same_weights("a", name)


@pytest.mark.parametrize("head", ["mp", "linear", "ridge"])
def test_with_no_flag_the_block_is_chosen_on_validation(head, deep, caplog):
    options = QUICK if head == "mp" else {}
    with caplog.at_level("INFO", "mpcache"):
        result = mpcache.probe(deep, "searched", head=head, **options)
    [record] = (record for record in caplog.records if record.msg.startswith("Chose block"))
    losses = {int(part.split()[-1]): float(part.split()[0]) for part in record.args[1].split(", ")}
    [chosen] = result["choices"]["blocks"]
    assert losses.keys() == {1, 2, 3}
    assert losses[chosen] == min(losses.values())
    mpcache.probe(deep, "named", head=head, blocks=chosen, **options)
    mpcache.probe(deep, "repeated", recipe="searched")
    assert tiny.same_weights("searched", "named")
    assert tiny.same_weights("searched", "repeated")


def test_a_refitted_series_searches_the_blocks_once(deep):
    mpcache.probe(deep, "series", seeds=2, refit=True, **QUICK)
    first, second = (mpcache.info(f"series/seed{seed}") for seed in (0, 1))
    assert "blocks" not in second["choices"]
    assert second["settings"]["blocks"] == first["choices"]["blocks"]


def test_a_cache_without_the_last_tokens_still_has_its_blocks(stripes):
    mpcache.extract(stripes, "c.h5", blocks=2, summary_only=True, **tiny.DEEP)
    assert mpcache.probe("c.h5", "frozen", **QUICK)["blocks"] == [2]
    assert mpcache.probe("c.h5", "tuned", head="mp+", from_block=2, **QUICK)["mode"] == "cached"


@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        *(("vit", name) for name in tiny.IMAGE_TUNINGS if name != "sidetune"),
        *((family, "lora") for family in ("eva", "eva-joined", "beit", "swin")),
        *((family, "ssf") for family in ("convnext", "resnet")),
    ],
)
def test_with_all_tokens_the_cache_equals_live_tuning_with_a_frozen_prefix(family, tuning, stripes):
    shared = QUICK | {"tune": tuning, "from_block": 1, "batch_size": 16, "crop": "none", "flip": False}
    cached = mpcache.probe(family_cache(family, stripes, blocks=1), "cached", train_tokens=1000, **shared)
    live = mpcache.probe(stripes, "live", **tiny.tunable(family) | shared)
    assert (cached["mode"], live["mode"]) == ("cached", "live")
    of_cache, of_live = tiny.weights("cached"), tiny.weights("live")
    assert of_cache.keys() == of_live.keys()
    assert any(name.startswith("backbone.later.") for name in of_cache)
    assert not any(name.startswith("backbone.first.") for name in of_cache)
    for name, values in of_cache.items():
        np.testing.assert_allclose(values, of_live[name], atol=1e-4, err_msg=name)
    assert_cache_gives_the_same_outputs("cached", "c.h5")


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_a_tuning_from_the_cache_reads_no_image_and_exports(task, stripes, tmp_path):
    root = shutil.copytree(stripes, tmp_path / "images")
    column = {"classification": "label", "multilabel": "tags", "regression": "angle"}[task]
    mpcache.extract(
        root / "table.csv", "c.h5", blocks=2, views=1, task=task, label_column=column, **tiny.DEEP
    )
    shutil.rmtree(root)
    result = mpcache.probe("c.h5", head="mp+", from_block=2, train_tokens=8, accumulate=2, **QUICK)
    assert (result["run"], result["mode"], result["from_block"]) == ("c-mp+-from2", "cached", 2)
    wanted = pytest.approx(result["metrics"]["test"], rel=1e-2)
    assert mpcache.evaluate(result["run"], "c.h5")["metrics"]["test"] == wanted
    if task == "regression":
        mpcache.export_onnx(result["run"], "model.onnx")
        assert mpcache.evaluate("model.onnx", stripes / "table.csv")["metrics"]["test"] == wanted


@pytest.mark.parametrize(("pool", "tokens"), [(1, 49), (2, 196)])
def test_a_step_takes_a_quarter_of_the_tokens_unless_they_are_pooled(pool, tokens, images):
    mpcache.extract(images, "c.h5", blocks=2, pool=pool, **tiny.DEEP | {"img_size": 224})
    mpcache.probe("c.h5", "run", head="mp+", from_block=2, **QUICK | {"epochs": 1})
    assert mpcache.info("run")["settings"]["train_tokens"] == tokens


def test_a_block_that_is_not_cached_is_computed_live(stripes, caplog):
    mpcache.extract(stripes, "c.h5", blocks=2, **tiny.DEEP)
    result = mpcache.probe("c.h5", "run", tune="lora", from_block=1, train_tokens=8, **QUICK)
    assert (result["mode"], result["from_block"]) == ("live", 1)
    assert "lacks block 1" in caplog.text


def test_a_stopped_tuning_resumes_and_streaming_works(deep):
    options = QUICK | {"tune": "lora", "from_block": 2, "train_tokens": 4, "max_memory": 1e-4}
    mpcache.probe(deep, "whole", **options)
    with tiny.stopped_after_a_save():
        mpcache.probe(deep, "resumed", **options)
    mpcache.probe(deep, "resumed", **options)
    assert mpcache.info("resumed")["settings"]["streamed"]
    assert tiny.same_weights("whole", "resumed")


@pytest.mark.parametrize("options", [{"blocks": 1}, {"tune": "ssf", "from_block": 1}])
def test_cache_dir_extracts_the_block_that_is_needed(options, stripes):
    result = mpcache.probe(stripes, "run", cache_dir="caches", **tiny.DEEP | QUICK | options)
    [cache] = Path("caches").glob("*.zarr")
    assert (result["mode"], mpcache.info(cache)["blocks"]) == ("cached", [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": 4}, "has the blocks 1 to 3, and no block 4"),
        ({"blocks": []}, "one block or more"),
        ({"blocks": 1, "head": "mp+"}, "give --from-block"),
        ({"from_block": 1}, "--from-block needs a tuning"),
        ({"from_block": 3, "tune": "lora"}, "leaves nothing to tune"),
        ({"from_block": 1, "tune": "sidetune"}, "cannot start at a middle block"),
        ({"from_block": 1, "tune": "lora", "mixup": 0.8}, "extract --views"),
        ({"from_block": 1, "tune": "vpt-deep", "train_tokens": 4}, "need all 16 tokens"),
    ],
)
def test_refusals(options, message, deep):
    with pytest.raises(MpcacheError, match=message):
        mpcache.probe(deep, "run", **options)


def test_a_head_needs_its_blocks_cached(stripes):
    mpcache.extract(stripes, "c.h5", **tiny.DEEP)
    with pytest.raises(MpcacheError, match=r"lacks block 2\. .* --blocks 2"):
        mpcache.probe("c.h5", blocks=[2, 3])
    with pytest.raises(MpcacheError, match="Give --cache-dir"):
        mpcache.probe(stripes, blocks=2, **tiny.DEEP)
