import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mpcache
from mpcache import MpcacheError
from mpcache.cache.reader import Cache

EXACT = tiny.OPTIONS | {"dtype": "float32"}
CHANGES = st.tuples(
    st.sampled_from(["add", "edit", "rename", "relabel", "delete", "copy", "swap"]),
    st.integers(0, 100),
    st.sampled_from(list(tiny.COLOURS)),
)


def apply(root, change, serial):
    kind, which, colour = change
    files = sorted(root.rglob("*.png"))
    file, new = files[which % len(files)], root / colour / f"new{serial}.png"
    if kind in ("add", "edit"):
        tiny.save(tiny.picture(10_000 + serial, colour), new if kind == "add" else file)
    elif kind in ("rename", "relabel"):
        file.rename(new if kind == "relabel" else file.with_name(new.name))
    elif kind == "copy":
        shutil.copy(file, new)
    elif kind == "swap" and file != files[0]:
        file.rename(new), files[0].rename(file), new.rename(files[0])
    elif kind == "delete" and len(files) > 1:
        file.unlink()


@pytest.mark.parametrize("suffix", [".zarr", ".h5"])
@settings(
    max_examples=8, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    rounds=st.lists(
        st.tuples(st.lists(CHANGES, min_size=2, max_size=6), st.booleans()), min_size=2, max_size=3
    )
)
def test_an_updated_cache_equals_a_fresh_one(suffix, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        root, cache, fresh = Path(scratch, "data"), Path(scratch, f"c{suffix}"), Path(scratch, "fresh.h5")
        mpcache.extract(tiny.class_folders(root, 3), cache, **EXACT)
        known = set(tiny.contents(root).values())
        for number, (changes, compacts) in enumerate(rounds):
            for serial, change in enumerate(changes, 100 * number):
                apply(root, change, serial)
            now = list(tiny.contents(root).values())
            assert mpcache.extract(root, cache, **EXACT)["extracted"] == sum(
                data not in known for data in now
            )
            known |= set(now)
            if compacts:
                known = set(now)
                assert mpcache.compact(cache)["rows"] == len(known)
            mpcache.extract(root, fresh, force=True, **EXACT)
            assert tiny.column(cache, "label") == {path: path.split("/")[0] for path in tiny.contents(root)}
            for name in ("tokens", "summary"):
                found, wanted = tiny.features(cache, name), tiny.features(fresh, name)
                assert all(tiny.relative_error(found[path], wanted[path]) < 1e-3 for path in wanted)
            assert mpcache.verify(cache)["ok"]


def test_an_edit_that_keeps_size_and_time_is_noticed(flat_images, cache_path):
    path = tiny.save(tiny.picture(1), flat_images / "red/a.bmp")
    mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
    status = path.stat()
    tiny.save(tiny.picture(2), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)["extracted"] == 1


def test_moving_images_between_splits_or_the_whole_dataset_costs_nothing(cache_path, tmp_path):
    root = tiny.split_folders(tmp_path / "data")
    mpcache.extract(root, cache_path, **tiny.OPTIONS)
    (root / "train/blue/0000.png").rename(root / "test/blue/0000.png")
    result = mpcache.extract(root.rename(tmp_path / "elsewhere"), cache_path, **tiny.OPTIONS)
    assert (result["extracted"], result["splits"]) == (0, {"train": 35, "val": 12, "test": 16})


def test_adding_images_moves_none_across_the_held_out_split(flat_images, cache_path):
    mpcache.extract(flat_images, cache_path, group_column="none", **tiny.OPTIONS)
    before = tiny.column(cache_path, "split")
    result = mpcache.extract(tiny.class_folders(flat_images, 90, 5000), cache_path, **tiny.OPTIONS)
    assert before.items() <= tiny.column(cache_path, "split").items()
    assert (result["extracted"], result["splits"]) == (270, {"train": 240, "val": 60})

    size = mpcache.info(cache_path)["bytes"]
    for path in flat_images.rglob("5*.png"):
        path.unlink()
    mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
    assert mpcache.compact(cache_path)["removed_rows"] == 270
    assert mpcache.info(cache_path)["bytes"] < size - 200 * 16 * 64 * 2
    assert tiny.column(cache_path, "split") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img_size": 32}, "preprocessing crop is 64, not 32"),
        ({"dtype": "int8"}, "dtype is float16, not int8"),
        ({"precision": "bf16"}, "precision is fp32, not bf16"),
        ({"backbone_args": {"depth": 1, "num_heads": 1}}, "num_heads is None, not 1"),
        ({"backbone_args": {"depth": 2}}, "weights is"),
        ({"window": (0, 100)}, "window"),
        ({"mean": (0, 0, 0)}, "mean"),
        ({"pool": 2}, "pool is 1, not 2"),
    ],
)
def test_other_settings_are_refused_by_name(change, message, images, cache):
    before = tiny.contents(cache)
    with pytest.raises(MpcacheError, match=message):
        mpcache.extract(images, cache, **tiny.OPTIONS | change)
    assert tiny.contents(cache) == before


def test_only_force_replaces_another_datasets_cache(images, cache_path, tmp_path):
    other = tiny.class_folders(tmp_path / "other", 2, 7000)
    mpcache.extract(images, cache_path, **tiny.OPTIONS)
    with pytest.raises(MpcacheError, match="holds other images"):
        mpcache.extract(other, cache_path, **tiny.OPTIONS)
    mpcache.extract(other, cache_path, force=True, **tiny.OPTIONS)
    assert mpcache.info(cache_path)["rows"] == 6


def test_another_table_of_the_same_folder_is_another_dataset(flat_images):
    for name, path in (("a.txt", "blue/0000.png"), ("b.txt", "blue/0001.png")):
        (flat_images / name).write_text(f"{path} blue")
    mpcache.extract(flat_images / "a.txt", "c.h5", **tiny.OPTIONS)
    with pytest.raises(MpcacheError, match="holds other images"):
        mpcache.extract(flat_images / "b.txt", "c.h5", **tiny.OPTIONS)


def test_force_inherits_nothing_from_an_unfinished_cache(flat_images):
    cut = tiny.save(tiny.picture(77), flat_images / "green/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-200])
    with pytest.raises(MpcacheError, match="truncated"):
        mpcache.extract(flat_images, "c.h5", views=3, strict=True, **tiny.OPTIONS)
    mpcache.extract(flat_images, "c.h5", force=True, **tiny.OPTIONS)
    assert mpcache.info("c.h5")["views"] == 0


def test_force_spares_a_run_inside_the_cache(flat_images):
    mpcache.extract(flat_images, "c.zarr", seed=np.int64(1), **tiny.OPTIONS)
    mpcache.probe("c.zarr", "c.zarr/run", epochs=np.int64(1), lr=np.array([1e-3, 2e-3]))
    with pytest.raises(MpcacheError, match="holds run"):
        mpcache.extract(flat_images, "c.zarr", force=True, **tiny.OPTIONS)


@pytest.mark.parametrize("force", [False, True])
def test_a_folder_of_other_files_is_never_replaced(force, images, cache_path):
    cache_path.mkdir()
    (cache_path / "thesis.txt").write_text("precious")
    with pytest.raises(MpcacheError):
        mpcache.extract(images, cache_path, force=force, **tiny.OPTIONS)
    assert tiny.contents(cache_path) == {"thesis.txt": b"precious"}


@pytest.mark.parametrize("repeated", [{}, {"backbone": "test_vit"}, {"img_size": 64}, {"weights": "none"}])
@pytest.mark.parametrize("storage", [{"dtype": "int8", "pool": 2}, {"summary_only": True}])
def test_an_update_needs_no_flag_repeated(storage, repeated, flat_images):
    options = tiny.OPTIONS | storage | {"mean": (0, 0, 0), "crop_pct": 0.7, "resize_mode": "squash"}
    mpcache.extract(flat_images, "c.h5", **options)
    tiny.save(tiny.picture(99), flat_images / "red/new.png")
    assert mpcache.extract(flat_images, "c.h5", **repeated)["extracted"] == 1
    mpcache.extract(flat_images, "fresh.h5", **options)
    found, wanted = (tiny.features(Path(name), "summary")["red/new.png"] for name in ("c.h5", "fresh.h5"))
    assert tiny.relative_error(found, wanted) < 1e-4


def test_an_update_keeps_the_tables_options_until_others_are_given(flat_images, cli):
    rows = [f"{p.parent.name}/{p.name},{p.parent.name},{int(p.stem) % 2}" for p in flat_images.glob("*/*")]
    Path("t.csv").write_text("\n".join(["path,colour,label", *rows]))
    cli("extract", "t.csv", "--root", flat_images, "--label-column", "colour", "--dtype", "int8", *tiny.FLAGS)
    assert cli("extract", "t.csv", "--json")["classes"] == list(tiny.COLOURS)
    assert cli("extract", shutil.copy("t.csv", "new.csv"), "-o", "t.zarr", "--json")["classes"] == list(
        tiny.COLOURS
    )
    Path("new.csv").write_text(Path("t.csv").read_text().replace("colour", "other"))
    warnings = cli("extract", "new.csv", "-o", "t.zarr").stderr
    assert "no longer has the cache's label column, colour" in warnings
    assert "now have another label" in warnings
    assert mpcache.info("t.zarr")["classes"] == ["0", "1"]


@pytest.mark.parametrize("is_read_first", [False, True])
def test_compacting_under_a_reader_is_not_called_damage(is_read_first, flat_images, cache_path):
    mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
    shutil.rmtree(flat_images / "blue")
    mpcache.extract(flat_images, cache_path)
    cache = Cache(cache_path)
    rows = cache.catalog.rows(cache.catalog.dataset.items)
    reads = [
        lambda: cache.read_into("summary", rows, cache.empty("summary", 20)),
        lambda: cache.gather("tokens", rows),
    ]
    if is_read_first:
        reads[0]()
    mpcache.compact(cache_path)
    for read in reads:
        with pytest.raises(MpcacheError, match="rewritten by another command, such as `mpcache compact`"):
            read()


def test_links_that_lead_to_themselves_are_skipped(flat_images):
    for name in ("red/loop", "red/loop.png", "circle"):
        (flat_images / name).symlink_to(flat_images / name)
    result = mpcache.extract(flat_images, "c.h5", **tiny.OPTIONS)
    assert result["images"] == 30
    assert [skip["path"] for skip in result["skipped"]] == ["circle", "red/loop", "red/loop.png"]
