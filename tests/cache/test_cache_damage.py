import json
import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
import tiny
import zarr

import mpcache
from mpcache import MpcacheError

pytestmark = pytest.mark.usefixtures("shortcuts")

ROW_BYTES = 16 * 64 * 2


@pytest.fixture(scope="module")
def many_images(tmp_path_factory):
    return tiny.class_folders(tmp_path_factory.mktemp("many"), 100)


@pytest.fixture
def filled(many_images, cache_path):
    mpcache.extract(many_images, cache_path, **tiny.OPTIONS)
    return cache_path


def chunk_place(cache, name, chunk):
    if cache.suffix == ".zarr":
        return next((cache / name).glob(f"c.{chunk}.*")), 0
    with h5py.File(cache, "r") as file:
        return cache, file[name].id.get_chunk_info(chunk).byte_offset


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def assert_found_and_repaired(cache, paths, tokens, cli):
    assert cli("verify", cache, "--json", status=1)["damaged"] == paths
    with pytest.raises(MpcacheError, match=r"damaged|incomplete"):
        mpcache.probe(cache, epochs=1)
    assert cli("verify", cache, "--repair", "--device", "cpu", "--json")["repaired"] == len(paths)
    assert "intact" in cli("verify", cache).stdout
    assert tiny.relative_error(tiny.stock(cache, "tokens"), tokens) < 1e-4


@pytest.mark.parametrize(("name", "row_bytes"), [("tokens", ROW_BYTES), ("summary", 256), ("checksums", 16)])
def test_a_flipped_byte(name, row_bytes, filled, cli):
    paths, tokens = list(tiny.column(filled, "row")), tiny.stock(filled, "tokens")
    path, offset = chunk_place(filled, name, 1)
    flip(path, offset + 7 * row_bytes + 5)
    assert_found_and_repaired(filled, [paths[263]], tokens, cli)


def test_a_truncated_file(filled, cli):
    paths, tokens = list(tiny.column(filled, "row")), tiny.stock(filled, "tokens")
    path, offset = chunk_place(filled, "tokens", 1)
    os.truncate(path, offset + 30 * ROW_BYTES + 9)
    assert_found_and_repaired(filled, paths[286:], tokens, cli)


@pytest.mark.parametrize("sizes", [[10], [100], [10, 450]])
def test_an_hdf5_file_survives_the_loss_of_its_last_byte_or_chunk(sizes, tmp_path):
    for size in sizes:
        mpcache.extract(tiny.class_folders(tmp_path / "data", size, size * 10), "c.h5", **tiny.OPTIONS)
    path = tmp_path / "c.h5"
    tokens = tiny.stock(path, "tokens")
    for lost in (1, 256 * ROW_BYTES):
        os.truncate(path, path.stat().st_size - lost)
        assert "is truncated" in mpcache.verify(path, repair=True, device="cpu")["problems"][0]
        assert tiny.relative_error(tiny.stock(path, "tokens"), tokens) < 1e-4


def test_a_missing_chunk(filled, cli):
    paths, tokens = list(tiny.column(filled, "row")), tiny.stock(filled, "tokens")
    if filled.suffix == ".zarr":
        chunk_place(filled, "tokens", 1)[0].unlink()
    else:
        with h5py.File(filled, "r+") as file:
            file["tokens"][256:] = 0
    assert_found_and_repaired(filled, paths[256:], tokens, cli)


def test_extract_recomputes_what_was_cut_off(filled, many_images):
    path, offset = chunk_place(filled, "tokens", 1)
    os.truncate(path, offset + 40 * ROW_BYTES)
    assert mpcache.extract(many_images, filled, **tiny.OPTIONS)["extracted"] == 4
    assert mpcache.verify(filled)["ok"]


def test_damage_to_unused_space_touches_no_image(filled):
    path, offset = chunk_place(filled, "tokens", 1)
    flip(path, offset + 100 * ROW_BYTES)
    os.truncate(path, offset + 200 * ROW_BYTES)
    result = mpcache.verify(filled)
    assert (result["ok"], len(result["problems"]), result["damaged"]) == (False, 2, [])
    mpcache.verify(filled, repair=True)
    assert mpcache.verify(filled)["ok"]
    assert len(tiny.stock(filled, "tokens")) == 300


def test_repair_needs_the_same_images(flat_images, cache_path, tmp_path):
    mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
    flip(*chunk_place(cache_path, "tokens", 0))
    moved = flat_images.rename(tmp_path / "moved")
    with pytest.raises(MpcacheError, match=r"blue/0000\.png.*--root"):
        mpcache.verify(cache_path, repair=True)
    original = (moved / "blue/0000.png").read_bytes()
    tiny.save(tiny.picture(999), moved / "blue/0000.png")
    with pytest.raises(MpcacheError, match="changed"):
        mpcache.verify(cache_path, repair=True, root=moved)
    (moved / "blue/0000.png").write_bytes(original)
    assert mpcache.verify(cache_path, repair=True, root=moved)["repaired"] == 1


def change(cache, name, index):
    if cache.suffix == ".zarr":
        zarr.open_group(cache, mode="r+")[name][index] += 1
    else:
        with h5py.File(cache, "r+") as file:
            file[name][index] += 1


def test_an_altered_table_is_refused(filled):
    change(filled, "images/row", 0)
    with pytest.raises(MpcacheError, match=r"image table.*checksum"):
        mpcache.verify(filled)


def test_altered_backbone_weights_are_found_and_stored_anew(filled, many_images):
    change(filled, "backbone/weights", 5000)
    assert mpcache.verify(filled)["problems"] == ["the backbone's weights are altered"]
    assert mpcache.extract(many_images, filled, **tiny.OPTIONS)["extracted"] == 0
    assert mpcache.verify(filled)["ok"]


def test_a_newer_format_is_refused(filled):
    if filled.suffix == ".zarr":
        zarr.open_group(filled, mode="r+").attrs["mpcache"] = {"format_version": 99}
    else:
        with h5py.File(filled, "r+") as file:
            file.attrs["mpcache"] = json.dumps({"format_version": 99})
    with pytest.raises(MpcacheError, match="format version 99, from a newer mpcache"):
        mpcache.probe(filled)


def test_a_recompressed_cache_trains_alike_and_can_be_made_plain_again(filled, many_images):
    wanted = mpcache.probe(filled, "before", epochs=1)
    tokens = tiny.stock(filled, "tokens")
    if filled.suffix == ".zarr":
        zarr.open_group(filled, mode="r+").create_array(
            "tokens", data=tokens, chunks=(7, 16, 64), overwrite=True
        )
    else:
        with h5py.File(filled, "r+") as file:
            del file["tokens"]
            file.create_dataset("tokens", data=tokens, compression="gzip")
    assert mpcache.probe(filled, "after", epochs=1)["metrics"] == wanted["metrics"]
    with pytest.raises(MpcacheError, match="mpcache compact"):
        mpcache.extract(many_images, filled, **tiny.OPTIONS)
    mpcache.compact(filled)
    assert mpcache.extract(many_images, filled, **tiny.OPTIONS)["reused"] == 300
    assert np.array_equal(tiny.stock(filled, "tokens"), tokens)


def test_a_moved_read_only_cache_needs_no_images(flat_images, cache_path, tmp_path):
    mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
    shutil.rmtree(flat_images)
    (shelf := tmp_path / "shelf").mkdir()
    moved = cache_path.rename(shelf / f"renamed{cache_path.suffix}")
    entries = [shelf, *shelf.rglob("*")]
    for entry in entries:
        entry.chmod(0o555)
    times = [entry.stat().st_mtime_ns for entry in entries]  # root may write anyway, so look for traces
    assert mpcache.verify(moved)["ok"]
    assert mpcache.probe(moved, epochs=2)["metrics"]["val"]["top1"] == 1
    assert [entry.stat().st_mtime_ns for entry in entries] == times
    for entry in entries:
        entry.chmod(0o755)


def test_a_second_writer_is_refused_until_the_first_dies(flat_images, cache_path):
    holder = (
        "import sys, pathlib, mpcache.runtime.files as f\n"
        "with f.sole_writer(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder, cache_path], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(MpcacheError, match="Another mpcache process is writing"):
            mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)
        first.kill()
    assert mpcache.extract(flat_images, cache_path, **tiny.OPTIONS)["extracted"] == 30
