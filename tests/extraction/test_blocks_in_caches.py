"""Middle blocks keep every promise of a cache."""

import shutil
from unittest import mock

import numpy as np
import pytest
import tiny
import torch

import mpcache
from mpcache import MpcacheError
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import load_backbone
from mpcache.cache.reader import Cache
from mpcache.cache.rows import RowFiles
from mpcache.config.inputs import BackboneConfig
from mpcache.data.images.loader import Loader, Request

ARRAYS = ("summary", "tokens", "blocks/1", "blocks/2")


def same_features(one, other, names=ARRAYS):
    pairs = ((tiny.features(one, name), tiny.features(other, name)) for name in names)
    return all(a.keys() == b.keys() and all(np.array_equal(a[path], b[path]) for path in a) for a, b in pairs)


@pytest.mark.parametrize(("dtype", "stored", "error"), [("float32", "f4", 1e-5), ("int8", "f2", 1e-3)])
def test_stock_libraries_read_what_the_block_gave(dtype, stored, error, flat_images, cache_path):
    options = tiny.tunable("vit") | {"resize_mode": "shortest"}
    assert mpcache.extract(flat_images, cache_path, blocks=[2, 1], dtype=dtype, **options)["blocks"] == [1]
    backbone, cache, seen = load_backbone(BackboneConfig.build(options)), Cache(cache_path), []
    backbone.model.blocks[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    found = tiny.features(cache_path, "blocks/1")
    loader = Loader(cache.catalog.dataset.reader, backbone.spec.preprocessing)
    backbone(torch.from_numpy(loader.load([Request(path) for path in found]).pixels))
    assert tiny.stock(cache_path, "blocks/1").dtype == stored
    assert seen[0].shape[1] == 5 + 4  # the class token and four registers
    assert tiny.relative_error(list(found.values()), seen[0]) < error


def test_blocks_are_added_without_touching_what_is_there(flat_images, cache_path, caplog):
    whole = cache_path.with_stem("whole")
    mpcache.extract(flat_images, whole, blocks=[1, 2], views=1, group_column="none", **tiny.DEEP)
    mpcache.extract(flat_images, cache_path, views=1, group_column="none", **tiny.DEEP)
    with mock.patch.object(
        Backbone, "_features", autospec=True, side_effect=Backbone._features
    ) as last_block:
        for block in (2, 1):
            with caplog.at_level("INFO", "mpcache"):
                assert mpcache.extract(flat_images, cache_path, blocks=block)["extracted"] == 30
    assert last_block.call_count == 2  # only to measure the shapes
    assert "the output of blocks 1, 2 in float16" in caplog.text
    assert all(np.array_equal(tiny.stock(cache_path, name), tiny.stock(whole, name)) for name in ARRAYS)
    assert mpcache.verify(cache_path)["ok"]
    assert mpcache.extract(flat_images, cache_path)["extracted"] == 0


@pytest.mark.parametrize("is_added", [False, True])
def test_a_stop_between_the_parts_of_a_row_is_resumed(is_added, flat_images, cache_path):
    whole, record = cache_path.with_stem("whole"), RowFiles._record
    mpcache.extract(flat_images, whole, blocks=[1, 2], **tiny.DEEP)
    if is_added:
        mpcache.extract(flat_images, cache_path, **tiny.DEEP)

    def stopping(row_files, name, rows, records):
        if name == "block_checksums/2" and rows.max(initial=0) > 10:
            raise KeyboardInterrupt
        record(row_files, name, rows, records)

    with mock.patch.object(RowFiles, "_record", stopping), pytest.raises(KeyboardInterrupt):
        mpcache.extract(flat_images, cache_path, blocks=[1, 2], **tiny.DEEP)
    with pytest.raises(MpcacheError, match="incomplete"):
        mpcache.probe(cache_path)
    mpcache.extract(flat_images, cache_path)
    assert same_features(cache_path, whole)


def test_damage_in_a_block_is_found_and_repaired(flat_images, cache_path):
    mpcache.extract(flat_images, cache_path, blocks=[1, 2], **tiny.DEEP)
    cache, before = Cache(cache_path), tiny.stock(cache_path, "blocks/2")
    RowFiles(cache.store, cache.catalog).write("blocks/2", 3, before[4:5])
    assert mpcache.verify(cache_path)["damaged"] == [cache.catalog.dataset.items[3].path]
    with pytest.raises(MpcacheError, match="is damaged"):
        mpcache.probe(cache_path, head="linear", blocks=2)
    assert mpcache.verify(cache_path, repair=True)["repaired"] == 1
    np.testing.assert_allclose(tiny.stock(cache_path, "blocks/2"), before, atol=1e-2)


def test_a_cache_with_blocks_grows_compacts_and_is_replaced(flat_images, cache_path):
    mpcache.extract(flat_images, cache_path, blocks=[1, 2], **tiny.DEEP)
    before = tiny.features(cache_path, "blocks/1")
    shutil.rmtree(flat_images / "blue")
    tiny.class_folders(flat_images, 100, first_seed=500)  # past the end of the first chunk
    assert mpcache.extract(flat_images, cache_path)["extracted"] == 300
    assert mpcache.compact(cache_path)["removed_rows"] == 10
    after = tiny.features(cache_path, "blocks/1")
    assert [np.array_equal(before[path], after[path]) for path in before if path in after] == [True] * 20
    assert mpcache.verify(cache_path)["ok"]
    assert mpcache.extract(flat_images, cache_path, force=True, **tiny.OPTIONS)["blocks"] == []


def test_a_users_own_blocks_are_not_overwritten(flat_images, tmp_path):
    zarr = pytest.importorskip("zarr")
    mpcache.extract(flat_images, "c.zarr", **tiny.DEEP)
    zarr.open_group("c.zarr").create_array("blocks/1", data=np.arange(3))
    with pytest.raises(MpcacheError, match="mpcache did not write"):
        mpcache.extract(flat_images, "c.zarr", blocks=1)
    assert tiny.stock(tmp_path / "c.zarr", "blocks/1").tolist() == [0, 1, 2]


def test_a_block_that_overflows_float16_is_refused_and_the_cache_stays(flat_images):
    mpcache.extract(flat_images, "c.h5", **tiny.DEEP | {"backbone_args": {"depth": 3, "init_values": 1e7}})
    with pytest.raises(MpcacheError, match="overflows float16"):
        mpcache.extract(flat_images, "c.h5", blocks=2)
    assert mpcache.verify("c.h5")["ok"]


def test_an_overflow_in_only_some_images_is_refused_too(flat_images, monkeypatch):
    outputs = Backbone.block_outputs

    def large_unless_blank(backbone, images, numbers):
        return {n: (1e7 if images.any() else 1) * v for n, v in outputs(backbone, images, numbers).items()}

    monkeypatch.setattr(Backbone, "block_outputs", large_unless_blank)
    with pytest.raises(MpcacheError, match=r"overflows float16\. Extract with --dtype float32,"):
        mpcache.extract(flat_images, "c.h5", blocks=1, dtype="int8", **tiny.DEEP)


@pytest.mark.parametrize("block", [0, 4])
def test_a_block_that_the_backbone_lacks_is_refused(block, flat_images, cache_path):
    with pytest.raises(MpcacheError, match=f"has the blocks 1 to 3, and no block {block}"):
        mpcache.extract(flat_images, cache_path, blocks=block, **tiny.DEEP)
    assert not cache_path.exists()
