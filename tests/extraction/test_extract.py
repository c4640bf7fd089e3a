import shutil
from collections import Counter, namedtuple

import numpy as np
import pytest
import timm
import tiny
import torch

import mpcache
from mpcache import MpcacheError


def test_formats_hold_equal_values_with_or_without_workers(images, cache, tmp_path, cli):
    result = cli("extract", images, "-o", "c.h5", *tiny.FLAGS, "--workers", 2, "--json")
    assert (result["images"], result["extracted"], result["reused"], result["skipped"]) == (63, 63, 0, [])
    assert result["classes"] == ["blue", "green", "red"]
    assert result["splits"] == {"train": 36, "val": 12, "test": 15}
    for name in ("tokens", "summary", "images/path", "images/label", "images/split", "images/row"):
        assert tiny.stock(tmp_path / "c.h5", name).tolist() == tiny.stock(cache, name).tolist()
    assert tiny.stock(cache, "tokens").shape == (63, 16, 64)
    assert tiny.stock(cache, "tokens").dtype == np.float16
    assert [path.name for path in tmp_path.iterdir()] == ["c.h5"]


def test_it_tells_the_size_the_held_out_split_and_the_next_command(flat_images, tmp_path, cli):
    result = cli("extract", flat_images, *tiny.FLAGS)
    assert "will take 69.6 kB" in result.stderr
    assert "6 training images are held out" in result.stderr
    assert result.stdout.endswith("Next: mpcache probe flat.zarr\n")
    held_out = [
        path for path, split in tiny.column(tmp_path / "flat.zarr", "split").items() if split == "val"
    ]
    assert Counter(path.split("/")[0] for path in held_out) == {"blue": 2, "green": 2, "red": 2}


def test_the_held_out_split_follows_the_seed(flat_images, tmp_path):
    splits = []
    for name, seed in (("a.h5", 1), ("b.h5", 1), ("c.h5", 2)):
        mpcache.extract(flat_images, name, seed=seed, **tiny.OPTIONS)
        splits.append(tiny.column(tmp_path / name, "split"))
    assert splits[0] == splits[1] != splits[2]


@pytest.mark.parametrize("name", ["valid", "Validation", "VAL"])
def test_names_of_the_validation_folder_and_a_class_that_it_lacks(name, tmp_path):
    root = tiny.split_folders(tmp_path / "data")
    shutil.rmtree((root / "val").rename(root / name) / "blue")
    result = mpcache.extract(root, "c.h5", **tiny.OPTIONS)
    assert (result["splits"]["val"], result["classes"]) == (8, ["blue", "green", "red"])
    assert mpcache.probe("c.h5", head="linear")["metrics"]["val"]["top1"] == 1


def test_hidden_files_are_ignored_and_odd_names_are_not(flat_images, cache_path):
    for hidden in (".ipynb_checkpoints/a.png", "red/.thumb.png", "__MACOSX/red/a.png", "red/.git/a.png"):
        tiny.save(tiny.picture(500), flat_images / hidden)
    (flat_images / "red/notes.txt").write_text("not a picture")
    (flat_images / "red/loop").symlink_to(flat_images)
    odd = ["red/UPPER.JPG", "red/no suffix", "red/deep/er/ü\n,[b].png", "red/latin\udce9.png"]
    for seed, name in enumerate(odd, 600):
        tiny.save(tiny.picture(seed), flat_images / name, format="PNG")
    result = mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
    assert (result["images"], result["classes"], result["skipped"]) == (34, ["blue", "green", "red"], [])
    assert mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)["reused"] == 34


def test_a_class_behind_a_broken_link_is_named(flat_images):
    (flat_images / "violet").symlink_to("unmounted")
    assert mpcache.extract(flat_images, **tiny.OPTIONS)["skipped"] == [
        {"path": "violet", "reason": "a broken link"}
    ]


def test_a_class_may_be_called_train(flat_images):
    (flat_images / "red").rename(flat_images / "train")
    assert mpcache.extract(flat_images, **tiny.OPTIONS)["classes"] == ["blue", "green", "train"]
    tiny.save(tiny.picture(99), flat_images / "train/steam/1.png")
    with pytest.raises(MpcacheError, match="a split or a class"):
        mpcache.extract(flat_images, **tiny.OPTIONS)


def test_splits_under_other_names_do_not_become_classes(tmp_path):
    for name in ("mytrain", "holdout"):
        tiny.class_folders(tmp_path / "data" / name, 1)
    with pytest.raises(MpcacheError, match="name them train, val and test"):
        mpcache.extract("data", **tiny.OPTIONS)


def test_unreadable_images_are_skipped_and_never_replaced(flat_images, cache_path, tmp_path, cli):
    mpcache.extract(flat_images, "clean.h5", dtype="float32", **tiny.OPTIONS)
    whole = tiny.save(tiny.picture(77), flat_images / "green/0012-cut.jpg").read_bytes()
    (flat_images / "green/0012-cut.jpg").write_bytes(whole[:-200])
    (flat_images / "blue/0003-empty.png").touch()
    (flat_images / "red/gone.png").symlink_to("nowhere")
    tiny.save(tiny.picture(78), flat_images / "loose.png")
    command = ("extract", flat_images, "-o", cache_path, "--dtype", "float32", *tiny.FLAGS)

    assert "cannot be used" in cli(*command, "--strict", status=1).stderr
    result = cli(*command, "--json")
    skipped = [skip["path"] for skip in result["skipped"]]
    assert skipped == ["blue/0003-empty.png", "green/0012-cut.jpg", "loose.png", "red/gone.png"]
    assert (result["images"], result["extracted"]) == (30, 30)
    clean, found = tiny.features(tmp_path / "clean.h5"), tiny.features(cache_path)
    assert found.keys() == clean.keys()
    assert all(tiny.relative_error(found[path], clean[path]) < 1e-5 for path in clean)

    before = tiny.contents(cache_path)
    assert "Skipped green/0012-cut.jpg" in cli(*command).stderr
    assert tiny.contents(cache_path) == before
    (flat_images / "green/0012-cut.jpg").write_bytes(whole)
    assert cli(*command, "--json")["extracted"] == 1


def test_strict_stops_at_an_image_that_fails_only_while_decoding(flat_images):
    path = tiny.save(tiny.picture(77), flat_images / "green/cut.jpg")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(MpcacheError, match=r"cut\.jpg.*truncated"):
        mpcache.extract(flat_images, strict=True, **tiny.OPTIONS)


def test_leaks_and_unlearnable_classes_are_reported(tmp_path):
    root = tiny.split_folders(tmp_path / "data")
    shutil.copy(root / "train/blue/0000.png", root / "test/blue/leak.png")
    shutil.copy(root / "train/blue/0001.png", root / "train/red/twin.png")
    tiny.save(tiny.picture(9999), root / "test/violet/new.png")
    leak, twin, unseen = mpcache.extract(root, **tiny.OPTIONS)["warnings"]
    assert "test/blue/leak.png (test) = train/blue/0000.png (train)" in leak
    assert "train/blue/0001.png (blue) = train/red/twin.png (red)" in twin
    assert "no training image" in unseen
    assert "violet" in unseen


@pytest.mark.parametrize(("scale", "message"), [(1e6, "overflows float16"), (float("nan"), "not finite")])
def test_values_that_cannot_be_stored_are_an_error(scale, message, flat_images, cache_path):
    model = timm.create_model("test_vit", depth=1, img_size=64)
    model.norm.weight.data *= scale
    torch.save(model.state_dict(), "w.pt")
    options = tiny.OPTIONS | {"weights": "w.pt"}
    with pytest.raises(MpcacheError, match=message):
        mpcache.extract(flat_images, cache_path, **options)
    assert not mpcache.info(cache_path)["complete"]
    if scale == 1e6:
        assert (
            mpcache.extract(flat_images, cache_path, dtype="float32", force=True, **options)["extracted"]
            == 30
        )


def test_too_little_space_is_refused_before_any_work(flat_images, cache_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(50_000))
    with pytest.raises(MpcacheError, match=r"Not enough free space.*50\.0 kB"):
        mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
    assert not cache_path.exists()


def test_int8_pooling_and_summary_only(images, cache, cache_path, tmp_path):
    full = tiny.stock(cache, "tokens").astype(np.float32)
    mpcache.extract(images, cache_path, dtype="int8", **tiny.OPTIONS)
    tokens, scales = tiny.stock(cache_path, "tokens"), tiny.stock(cache_path, "scales")
    assert (tokens.dtype, scales.shape) == (np.int8, (63, 16))
    assert tiny.relative_error(tokens * scales[:, :, None], full) < 0.01

    mpcache.extract(images, cache_path, pool=3, force=True, **tiny.OPTIONS)
    grid, pooled = full.reshape(63, 4, 4, 64), tiny.stock(cache_path, "tokens")
    assert pooled.shape == (63, 4, 64)
    assert tiny.relative_error(pooled[:, 0], grid[:, :3, :3].mean((1, 2))) < 1e-3
    assert tiny.relative_error(pooled[:, 1], grid[:, :3, 3].mean(1)) < 1e-3

    mpcache.extract(images, cache_path, summary_only=True, force=True, **tiny.OPTIONS)
    assert np.array_equal(tiny.stock(cache_path, "summary"), tiny.stock(cache, "summary"))
    with pytest.raises(KeyError):
        tiny.stock(cache_path, "tokens")
    assert mpcache.probe(cache_path, head="linear")["metrics"]["test"]["top1"] == 1
    with pytest.raises(MpcacheError, match="--summary-only"):
        mpcache.probe(cache_path)


def test_views_are_seeded_added_later_and_for_training_images_only(images, cache, cache_path, tmp_path):
    mpcache.extract(images, cache_path, views=1, **tiny.OPTIONS)
    assert mpcache.extract(images, cache_path, views=2, **tiny.OPTIONS)["extracted"] == 36
    mpcache.extract(images, "at-once.h5", views=2, **tiny.OPTIONS)
    tokens = tiny.stock(cache_path, "tokens")
    assert tiny.stock(cache_path, "rows/view").tolist() == [0] * 63 + [1] * 36 + [2] * 36
    assert tiny.relative_error(tokens, tiny.stock(tmp_path / "at-once.h5", "tokens")) < 1e-3
    assert tiny.relative_error(tokens[:63], tiny.stock(cache, "tokens")) < 1e-3
    assert tiny.relative_error(tokens[63:99], tokens[99:]) > 0.05
    with pytest.raises(MpcacheError, match="view seed is 0, not 5"):
        mpcache.extract(images, cache_path, seed=5, **tiny.OPTIONS)


def test_reduced_precision_is_close_and_is_remembered(images, cache, tmp_path):
    mpcache.extract(images, "c.h5", **tiny.OPTIONS | {"precision": "bf16"})
    assert (
        1e-3
        < tiny.relative_error(tiny.stock(tmp_path / "c.h5", "tokens"), tiny.stock(cache, "tokens"))
        < 0.03
    )
    assert mpcache.extract(images, "c.h5", **tiny.OPTIONS | {"precision": "auto"})["reused"] == 63
    assert mpcache.info("c.h5")["precision"] == "bf16"
