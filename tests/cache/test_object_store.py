"""Caches at s3:// addresses, against a real server."""

import gc
import json
import os
import shutil
import subprocess
import sys
import uuid
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import s3_server
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.cache import bucket, layout, mirror
from mpcache.cache.bucket import Bucket
from mpcache.cache.reader import Cache, store_at
from mpcache.cache.remote_store import RemoteStore

pytestmark = [
    pytest.mark.skipif(not s3_server.WEED.exists(), reason="SeaweedFS is not installed; .ci/run does that"),
    pytest.mark.usefixtures("no_pilot"),
]


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    server = s3_server.Server(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def other_machine(tmp_path, monkeypatch):
    """Call it to go on with an empty mirror."""
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / uuid.uuid4().hex))


@pytest.fixture
def server(running_server, monkeypatch, other_machine):
    for name, value in running_server.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bucket, "RETRIES", 0)
    monkeypatch.setattr(bucket, "RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 0.3)
    other_machine()
    return running_server


@pytest.fixture
def address(server):
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}/c.zarr"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(layout, "MAX_CHUNK_ROWS", 8)
    monkeypatch.setattr(RemoteStore, "chunks_in_a_round", 2)


@pytest.fixture
def downloads(monkeypatch):
    names = []
    download = Bucket.download
    monkeypatch.setattr(
        Bucket, "download", lambda self, name, file: names.append(name) or download(self, name, file)
    )
    return names


def tokens_of(place):
    cache = Cache(Path(place))
    items = cache.catalog.dataset.items
    rows = cache.gather("tokens", cache.catalog.rows(items))
    return {item.path: row.tobytes() for item, row in zip(items, rows, strict=True)}


def test_every_command_takes_an_address(address, server, images, cache, cli, other_machine, downloads):
    assert cli("extract", images, "-o", address, *tiny.FLAGS, "--workers", "0", "--json")["cache"] == address
    other_machine()
    downloads.clear()
    assert cli("info", address, "--json")["complete"]
    assert not any(name.startswith("tokens/c") for name in downloads)
    result = cli("probe", address, "--epochs", "2", "--json")
    assert result["run"] == "c-mp"
    downloads.clear()
    assert cli("eval", "c-mp", address, "--json")["metrics"] == result["metrics"]
    assert len(cli("predict", "c-mp", address, "--json")["predictions"]) == 63
    assert cli("audit", address, "--json")["cache"] == address
    cli("compare", address, "--heads", "linear")
    cli("compare", "c-mp", "c-compare/linear", "-o", "both")
    cli("extract", images / "test", "--like", address, "-o", "like.zarr")
    assert downloads == []
    copy = server.download(address, Path("copy.zarr"))
    assert tiny.features(copy).keys() == tiny.features(cache).keys()
    assert mpcache.verify(copy)["ok"]
    written = b"".join(tiny.contents(Path()).values())
    assert not any(text.encode() in written for text in server.variables.values())


def test_an_update_and_compacting_leave_a_plain_zarr_group(
    address, server, flat_images, small_chunks, downloads
):
    mpcache.extract(flat_images, address, **tiny.OPTIONS)
    server.client.put(address.split("/", 3)[3] + "/notes.txt", b"mine")
    shutil.rmtree(flat_images / "red")
    tiny.save(tiny.picture(99), flat_images / "blue/new.png")
    assert mpcache.extract(flat_images, address, **tiny.ON_CPU)["extracted"] == 1
    before = tokens_of(address)
    assert mpcache.compact(address)["removed_rows"] == 10
    copy = server.download(address, Path("copy.zarr"))
    assert {path: row.tobytes() for path, row in tiny.features(copy).items()} == before
    assert len(list(copy.glob("tokens/c.*"))) == 3
    assert not list(copy.glob(".*"))
    mpcache.extract(flat_images, address, force=True, summary_only=True, **tiny.OPTIONS)
    assert "notes.txt" in server.objects(address)
    assert not any(name.startswith("tokens") for name in server.objects(address))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("moves", [False, True])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_and_resumes(
    moves, server, flat_images, small_chunks, monkeypatch, other_machine
):
    """The first change of each kind after a change of another kind is the last thing that the writer does."""
    more = shutil.copytree(flat_images, flat_images.with_name("more"))
    tiny.class_folders(more, 4, first_seed=500)
    mpcache.extract(flat_images, "local.zarr", **tiny.OPTIONS)
    old = tokens_of("local.zarr")
    mpcache.extract(more, "local.zarr", **tiny.ON_CPU)
    new = tokens_of("local.zarr")
    seen = set()
    for last_step in count(1):
        address = f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}.zarr"
        mpcache.extract(flat_images, address, **tiny.OPTIONS)
        steps = []

        def mortal(kind, steps=steps, last_step=last_step):
            real = getattr(Bucket, kind)

            def step(self, name, *rest, **options):
                if len(steps) >= last_step:
                    raise (MpcacheError if name == bucket.LOCK else Killed)
                if name not in (bucket.LOCK, [bucket.LOCK]) and steps[-1:] != [kind]:
                    steps.append(kind)
                return real(self, name, *rest, **options)

            return step

        with monkeypatch.context() as patch:
            for kind in ("upload", "swap", "copy", "delete"):
                patch.setattr(Bucket, kind, mortal(kind))
            try:
                mpcache.extract(more, address, **tiny.ON_CPU)
            except (Killed, MpcacheError):
                assert len(steps) >= last_step
        if len(steps) < last_step:
            break
        with monkeypatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(Path(f"reader{last_step}").resolve()))
            seen.add([old, new].index(tokens_of(address)))
        if moves:
            other_machine()
        mpcache.extract(more, address, **tiny.ON_CPU)
        assert tokens_of(address) == new
        assert mpcache.verify(server.download(address, Path(f"{last_step}.zarr")))["ok"]
    assert seen == {0, 1}


def test_a_server_that_dies_during_the_upload_loses_no_work(address, server, flat_images, monkeypatch):
    upload = Bucket.upload

    def dying(self, name, file, **options):
        if name.startswith("tokens/c"):
            server.kill()
        return upload(self, name, file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "upload", dying)
        with pytest.raises(MpcacheError, match="does not answer"):
            mpcache.extract(flat_images, address, **tiny.OPTIONS)
    server.start()
    with pytest.raises(MpcacheError, match="is incomplete"):
        mpcache.probe(address)
    assert mpcache.extract(flat_images, address, **tiny.OPTIONS)["extracted"] == 0
    assert mpcache.verify(address)["ok"]


def test_a_second_writer_is_refused(address, flat_images, other_machine, monkeypatch):
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 60)
    with store_at(Path(address)).writing():
        for _ in ("on this machine", "on another"):
            with pytest.raises(MpcacheError, match=f"Another mpcache process is writing {address}"):
                mpcache.extract(flat_images, address, **tiny.OPTIONS)
            other_machine()


def test_a_reader_is_told_of_an_update_that_overtook_it(address, flat_images, other_machine):
    mpcache.extract(flat_images, address, **tiny.OPTIONS)
    other_machine()
    reader = Cache(Path(address))
    other_machine()
    tiny.save(tiny.picture(99), flat_images / "blue/new.png")
    mpcache.extract(flat_images, address, **tiny.ON_CPU)
    with pytest.raises(MpcacheError, match="was updated while it was being read"):
        reader.gather("tokens", np.arange(3))


@pytest.mark.parametrize("name", ["tokens/c.1.0.0", "checksums/c.1.0"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_verify_finds_and_repairs_an_object(
    name, is_missing, address, server, flat_images, small_chunks, other_machine
):
    mpcache.extract(flat_images, address, **tiny.OPTIONS)
    wanted = tokens_of(address)
    key = server.objects(address)[name]
    if is_missing:
        server.client.delete(key)
        other_machine()
        with pytest.raises(MpcacheError, match=f"damaged: {name}"):
            tokens_of(address)
    else:
        server.client.put(key, bytes(server.client.get(key).bytes())[::-1])
        shutil.rmtree(flat_images)  # the mirror's copy will do
    found = mpcache.verify(address)
    assert (found["ok"], len(found["damaged"])) == (False, 8)
    assert name in found["problems"][0]
    mpcache.verify(address, repair=True, device="cpu")
    other_machine()
    assert mpcache.verify(address)["ok"]
    assert tokens_of(address) == wanted


def test_wrong_keys_and_places(address, server, flat_images, cli, monkeypatch):
    def refusal(place):
        return cli("extract", flat_images, "-o", place, *tiny.FLAGS, status=1).stderr

    assert "does not exist" in cli("info", address, status=1).stderr
    assert "bucket does not exist" in refusal("s3://missing/c.zarr")
    server.client.put(address.split("/", 3)[3] + "/photo.jpg", b"mine")
    assert "not an mpcache cache" in refusal(address)
    for name, code in (
        ("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "InvalidAccessKeyId"),
    ):
        monkeypatch.setenv(name, "quite-wrong")
        assert code in refusal(address)
        assert "quite-wrong" not in refusal(address)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "from-windows\r")
    assert "stray character" in refusal(address)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint.removeprefix("http://"))
    assert "must start with" in refusal(address)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "needs credentials" in refusal(address)
    assert not Path("s3:").exists()


def test_a_changed_header_is_no_empty_place(address, server, flat_images, images, other_machine):
    mpcache.extract(flat_images, address, **tiny.OPTIONS)
    key = server.objects(address)["zarr.json"]
    server.client.put(key, bytes(server.client.get(key).bytes()) + b" ")
    other_machine()
    with pytest.raises(MpcacheError, match=r"zarr\.json has changed"):
        mpcache.extract(images, address, **tiny.OPTIONS)
    server.client.delete(server.objects(address)["mpcache.json"])
    assert mpcache.verify(address)["ok"]


def test_a_stored_version_3_cache_opens(address, server):
    shutil.unpack_archive(tiny.REPOSITORY / "tests/fixtures/v3/files.zip", ".")
    for name, content in tiny.contents(Path("compact.zarr")).items():
        server.client.put(f"{address.split('/', 3)[3]}/{name}", content)
    assert "mpcache.json" in server.objects(address)
    assert mpcache.verify(address)["ok"]
    assert tokens_of(address) == tokens_of("compact.zarr")


def test_a_stopped_force_does_not_replace_the_cache_later(address, flat_images):
    mpcache.extract(flat_images, address, **tiny.OPTIONS)
    before = tokens_of(address)
    wrong = tiny.class_folders(Path("wrong"), 3, first_seed=500)
    with mock.patch("mpcache.extraction.extractor.regroup", side_effect=Killed), pytest.raises(Killed):
        mpcache.extract(wrong, address, force=True, **tiny.OPTIONS)
    mpcache.verify(address, repair=True)
    assert tokens_of(address) == before


def test_a_writer_that_lost_its_lease_harms_nothing(address, flat_images, monkeypatch, other_machine):
    upload = Bucket.upload

    def asleep(self, name, file, **options):
        if name == "tokens/c.0.0.0":
            monkeypatch.setattr(Bucket, "upload", upload)
            other_machine()
            mpcache.extract(
                tiny.class_folders(Path("other"), 3, first_seed=500), address, force=True, **tiny.OPTIONS
            )
        return upload(self, name, file, **options)

    monkeypatch.setattr(bucket.Lease, "_keep_renewing", lambda _: None)
    monkeypatch.setattr("mpcache.cache.remote_store.TRANSFERS", 1)
    monkeypatch.setattr(Bucket, "upload", asleep)
    with pytest.raises(MpcacheError, match="Another mpcache process"):
        mpcache.extract(flat_images, address, **tiny.OPTIONS)
    found = mpcache.verify(address)
    assert (found["ok"], found["images"]) == (True, 9)


def test_lost_weights_are_stored_again(address, server, flat_images, other_machine):
    mpcache.extract(flat_images, address, **tiny.OPTIONS)
    server.client.delete(server.objects(address)["backbone/weights/c/0"])
    other_machine()
    mpcache.extract(flat_images, address, **tiny.OPTIONS)
    other_machine()
    assert mpcache.verify(address)["ok"]


def test_a_manifest_cannot_name_other_files(address, server):
    manifest = {
        "format_version": 3,
        "files": {"tokens/../../../x": ["00", 1]},
        "draft": None,
        "removed": [],
        "replaces": False,
    }
    server.client.put(address.split("/", 3)[3] + "/mpcache.json", json.dumps(manifest).encode())
    with pytest.raises(MpcacheError, match=r"mpcache\.json is damaged"):
        mpcache.info(address)


def test_an_uploaded_cache_of_over_1000_objects_is_read_and_updated(address, server, monkeypatch):
    monkeypatch.setattr(layout, "MAX_CHUNK_ROWS", 1)
    images = tiny.class_folders(Path("images"), 112)
    mpcache.extract(images, "local.zarr", **tiny.OPTIONS)
    for name, content in tiny.contents(Path("local.zarr")).items():
        server.client.put(f"{address.split('/', 3)[3]}/{name}", content)
    assert len(server.objects(address)) > 1000
    tiny.save(tiny.picture(999), images / "blue/new.png")
    assert mpcache.extract(images, address, **tiny.ON_CPU)["extracted"] == 1
    assert tokens_of("local.zarr").items() < tokens_of(address).items()


def test_the_mirror_keeps_only_what_fits_beside_the_cache_in_use(
    address, flat_images, images, monkeypatch, downloads
):
    monkeypatch.setattr(mirror, "MOST_BYTES", 1000)
    other = address.replace("c.zarr", "other.zarr")
    mpcache.extract(flat_images, address, **tiny.OPTIONS)
    tokens_of(address)
    assert downloads == []
    gc.collect()  # a cache that is open keeps its objects
    mpcache.extract(images, other, **tiny.OPTIONS)
    held = sum(file.stat().st_size for file in Path(os.environ["XDG_CACHE_HOME"]).glob("*/mirror/objects/*"))
    assert held <= mpcache.info(other)["bytes"]


@pytest.mark.parametrize("mirrors", ["rank$RANK", "rank1"])
def test_two_ranks_need_no_shared_folder_and_bear_one(mirrors, address, tmp_path):
    images = tiny.class_folders(tmp_path / "images", 90)
    mpcache.extract(images, "alone.zarr", dtype="compact", resize_mode="squash", **tiny.OPTIONS)
    own_mirror = f'XDG_CACHE_HOME={tmp_path}/{mirrors} exec "$0" -m mpcache "$@"'
    command = [
        "extract",
        images,
        "-o",
        address,
        "--dtype",
        "compact",
        "--resize-mode",
        "squash",
        "--workers",
        "0",
    ]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script = ["--no-python", "--", "sh", "-c", own_mirror, sys.executable]
    subprocess.run([sys.executable, *launcher, *script, *command, *tiny.FLAGS], check=True)
    assert list(tmp_path.glob("rank1/mpcache/mirror/objects/*"))
    found, wanted = (Cache(Path(place)).token_values(np.arange(270)) for place in (address, "alone.zarr"))
    assert tiny.relative_error(found, wanted) < 0.01
