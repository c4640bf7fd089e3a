"""Images inside zip, tar and Parquet files give what the same images in folders give."""

import io
import json
import shutil
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.data.containers import parquet, read_bytes
from mpcache.data.dataset import SPLITS

NAMES = ["red", "blue", "green"]  # not in sorted order


def samples(images, split):
    return [(file.read_bytes(), file.parent.name) for file in sorted((images / split).rglob("*.png"))]


def write_parquet(path, rows, **options):
    """As Hugging Face datasets writes it."""
    features = {"image": {"_type": "Image"}, "label": {"names": NAMES, "_type": "ClassLabel"}}
    entries = [
        {"image": {"bytes": data, "path": None}, "label": NAMES.index(n) if n else -1} for data, n in rows
    ]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(entries, metadata=metadata), path, **options)


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def as_parquet(images):
    for split in SPLITS:
        rows = samples(images, split)
        for number, part in enumerate((rows[:7], rows[7:])):
            write_parquet(Path(f"source/data/{split}-{number:05}-of-00002.parquet"), part, row_group_size=5)
    tiny.save(tiny.picture(0), Path("source/figure.png"))
    return Path("source")


def as_webdataset(images):
    for split in SPLITS:
        members = {}
        for number, (data, label) in enumerate(samples(images, split)):
            name, text = ("json", json.dumps({"label": label})) if split == "val" else ("cls", f"{label}\n")
            members |= {f"{number:04}.png": data, f"{number:04}.{name}": text.encode()}
        write_tar(Path(f"source/colours-{split}-000.tar"), members)
    return Path("source")


def as_zip(images):
    return Path(shutil.make_archive("source", "zip", images.parent, images.name))


def as_tar(images):
    return Path(shutil.make_archive("source", "tar", images))


def as_zip_for_each_split(images):
    for split in SPLITS:
        shutil.make_archive(f"source/{split}", "zip", images, split)
    return Path("source")


def by_content(cache):
    rows = tiny.stock(cache, "images/row")
    columns = [tiny.stock(cache, f"images/{name}").tolist() for name in ("label", "split")]
    order = sorted(range(len(rows)), key=lambda i: tiny.stock(cache, "rows/content")[rows[i]].tobytes())
    return [[column[i] for i in order] for column in columns], tiny.stock(cache, "summary")[rows[order]]


@pytest.mark.parametrize("packed", [as_parquet, as_webdataset, as_zip, as_tar, as_zip_for_each_split])
def test_every_command_reads_them(packed, images, cache, run):
    source = packed(images)
    assert not mpcache.extract(source, "c.h5", strict=True, **tiny.OPTIONS)["warnings"]
    (labels, features), (wanted_labels, wanted) = by_content(Path("c.h5")), by_content(cache)
    assert labels == wanted_labels
    np.testing.assert_allclose(features, wanted, atol=1e-5)
    assert mpcache.extract(source, "c.h5")["extracted"] == 0
    assert mpcache.evaluate(run, source)["metrics"] == mpcache.evaluate(run, images)["metrics"]
    predictions = mpcache.predict(run, source)["predictions"]
    assert sorted(row["label"] for row in predictions) == sorted(NAMES * 21)
    assert mpcache.predict(run, predictions[0]["path"])["predictions"][0]["label"] == predictions[0]["label"]
    assert mpcache.probe("c.h5", "tuned", tune="lora", head="linear", epochs=1)["mode"] == "live"


def test_a_shard_that_is_a_link_as_in_the_hubs_cache(images):
    write_parquet(Path("blobs/0a1b"), samples(images, "train"))
    Path("train.parquet").symlink_to("blobs/0a1b")
    assert mpcache.extract("train.parquet", **tiny.OPTIONS)["extracted"] == 36
    assert mpcache.extract("train.parquet")["reused"] == 36


def test_tables_inside_and_beside_a_zip_file():
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for number in range(2):
            archive.write(tiny.save(tiny.picture(number), Path("x.png")), f"pets/train/é{number}.png")
        archive.writestr("pets/train.csv", "id,label\né0,cat\né1,dog")
    Path("x.png").unlink()
    assert mpcache.extract("photos.zip", **tiny.OPTIONS)["classes"] == ["cat", "dog"]
    Path("other.csv").write_text("id,label\né0,a\né1,b")
    for root in ("photos.zip", None):
        assert mpcache.extract("other.csv", root=root, force=True, **tiny.OPTIONS)["classes"] == ["a", "b"]


def test_a_members_name_leads_nowhere_else(tmp_path):
    outside = tiny.save(tiny.picture(9), tmp_path / "outside.png")
    data = [tiny.save(tiny.picture(n), tmp_path / "x.png").read_bytes() for n in range(3)]
    write_tar(Path("in/a.tar"), {"/cat/1.png": data[0], "./dog/1.png": data[1], "../../made.png": data[2]})
    with tarfile.open("in/a.tar", "a") as archive:
        link = tarfile.TarInfo("cat/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(link)
    result = mpcache.extract("in/a.tar", "c.h5", **tiny.OPTIONS)
    assert (result["images"], [skip["path"] for skip in result["skipped"]]) == (2, ["cat/link.png"])
    assert not list(tmp_path.parent.rglob("made.png"))
    with pytest.raises(FileNotFoundError):
        read_bytes(Path("in/a.tar/../../outside.png"))


@pytest.mark.parametrize(
    ("packed", "kind"), [(as_parquet, "Parquet"), (as_webdataset, "tar"), (as_zip_for_each_split, "zip")]
)
def test_a_shard_that_is_cut_short_is_an_error(packed, kind, images):
    shard = max((file for file in packed(images).rglob("*.*") if file.suffix != ".png"), key=str)
    shard.write_bytes(shard.read_bytes()[:7168])
    with pytest.raises(MpcacheError, match=f"{shard.name} cannot be read as a {kind} file"):
        mpcache.extract("source", **tiny.OPTIONS)


def test_parquet_rows_in_any_order_within_the_memory_limit(monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 3000)
    monkeypatch.setattr(parquet, "KEPT_BYTES", 8000)
    random = np.random.default_rng(0)
    rows = [(random.bytes(1000), "red") for _ in range(50)]
    write_parquet(Path("a.parquet"), rows, row_group_size=23)
    for row in random.permutation(50):
        assert read_bytes(Path(f"a.parquet/image/{row}")) == rows[row][0]
        assert sum(batch.nbytes for batch in parquet._batches.values()) <= 8000


def test_unlabelled_rows_wait_in_the_pool_and_shards_of_no_split_are_left_out(images):
    write_parquet(Path("source/train.parquet"), samples(images, "train"))
    write_parquet(Path("source/test.parquet"), [(data, None) for data, _ in samples(images, "test")])
    write_parquet(Path("source/extra.parquet"), samples(images, "val"))
    result = mpcache.extract("source", **tiny.OPTIONS)
    assert (result["images"], result["unlabelled"]) == (51, 15)
    assert Counter(tiny.column(Path("source.zarr"), "split").values())["test"] == 15
    assert "extra.parquet" in result["warnings"][0]


@pytest.mark.parametrize("source", ["set", "set/train.parquet"])
def test_parquet_rows_that_only_name_their_image(source):
    files = [tiny.save(tiny.picture(n), Path(f"set/photos/{n}.png")) for n in range(6)]
    cells = [{"bytes": None, "path": f"photos/{n}.png"} for n in range(4)]
    cells += [{"bytes": None, "path": str(files[4].resolve())}, {"bytes": files[5].read_bytes(), "path": "x"}]
    table = pyarrow.Table.from_pylist([{"image": cell, "label": "ab"[n % 2]} for n, cell in enumerate(cells)])
    pyarrow.parquet.write_table(table, "set/train.parquet", row_group_size=4)
    result = mpcache.extract(source, "c.h5", **tiny.OPTIONS)
    assert (result["extracted"], result["skipped"]) == (6, [])
    tiny.save(tiny.picture(99), files[0])
    assert mpcache.extract(source, "c.h5")["extracted"] == 1


def test_shards_that_are_missing_or_unread_are_named(images):
    source = as_parquet(images)
    (source / "data/train-00001-of-00002.parquet").unlink()
    (source / "data/val-1.tar.gz").touch()
    tiny.save(tiny.picture(1), source / "figures/more.png")
    warnings = " ".join(mpcache.extract(source, **tiny.OPTIONS)["warnings"])
    assert "Only 1 of the 2 shards like data/train-00000" in warnings
    assert "No image is taken from data/val-1.tar.gz." in warnings
