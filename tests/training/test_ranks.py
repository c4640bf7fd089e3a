"""Real processes, talking over gloo on the loopback address."""

import json
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import safetensors.numpy
import tiny
from forks import Fork

import mpcache
from mpcache.cli.process import relaunch

EXTRACT = [*tiny.FLAGS, "--dtype", "float32", "--workers", "0"]


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    root = tiny.class_folders(tmp_path_factory.mktemp("ranks") / "data", 200)
    mpcache.extract(root, root.with_suffix(".h5"), dtype="float32", **tiny.OPTIONS)
    return root


def start_ranks(*arguments, machines=1):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    return [
        Fork(
            "-m",
            "mpcache",
            *arguments,
            variables=shared | {"RANK": str(rank), "GROUP_RANK": str(rank % machines)},
        )
        for rank in range(2)
    ]


def assert_same_features(cache, single):
    found, wanted = tiny.features(cache), tiny.features(single.with_suffix(".h5"))
    assert found.keys() == wanted.keys()
    assert all(tiny.relative_error(found[path], wanted[path]) < 1e-3 for path in wanted)


def test_two_ranks_under_the_launcher_equal_one(single, tmp_path, capfd):
    assert relaunch(2, ["extract", str(single), "-o", "c.h5", *EXTRACT, "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["extracted"] == 600
    assert_same_features(tmp_path / "c.h5", single)


def has_a_row(cache):
    try:
        return len(mpcache.verify(cache)["damaged"]) < 600
    except mpcache.MpcacheError:  # it is not there yet, or was written to meanwhile
        return False


def test_a_killed_rank_is_made_up_for_by_another_number_of_ranks(single, cache_path):
    machines = 2 if cache_path.suffix == ".zarr" else 1
    first, second = start_ranks(
        "extract", single, "-o", cache_path, *EXTRACT, "--batch-size", 1, machines=machines
    )
    ranks = [psutil.Process(rank.pid) for rank in (first, second)]
    while not has_a_row(cache_path):
        assert first.poll() is None, first.communicate()
        for rank in ranks:
            rank.resume()
        time.sleep(0.02)
        for rank in ranks:  # or they might finish while the cache is looked at
            rank.suspend()
    second.kill()
    ranks[0].resume()
    second.communicate()
    assert "Another rank stopped" in first.communicate(timeout=120)[1]
    assert first.returncode == 1
    assert 0 < mpcache.extract(single, cache_path, dtype="float32", **tiny.OPTIONS)["extracted"] <= 256
    assert_same_features(cache_path, single)


def test_hdf5_is_refused_across_machines(single, tmp_path):
    for rank in start_ranks("extract", single, "-o", "c.h5", *EXTRACT, machines=2):
        assert "Use Zarr: -o c.zarr" in rank.communicate(timeout=120)[1]
        assert rank.returncode == 1
    assert not list(tmp_path.iterdir())


def test_data_parallel_probing_equals_one_process(cache, tmp_path):
    flags = ["--epochs", 3, "--batch-size", 8, "--train-tokens", 8, "--device", "cpu", "--precision", "fp32"]
    first, second = start_ranks("probe", cache, "-o", "two", *flags, "--no-mix", "--json")
    options = {"epochs": 3, "batch_size": 8, "train_tokens": 8, "device": "cpu", "precision": "fp32"}
    wanted = mpcache.probe(cache, "one", mix=False, **options)
    assert json.loads(first.communicate(timeout=120)[0])["metrics"] == wanted["metrics"]
    assert second.communicate(timeout=120)[0] == ""
    one, two = (safetensors.numpy.load_file(tmp_path / run / "weights.safetensors") for run in ("one", "two"))
    for name in ("projection.weight", "second_order.weight"):
        assert tiny.relative_error(two[name], one[name]) < 1e-3


def test_live_training_on_two_ranks_equals_one_process(images, cli):
    command = ["probe", images, *tiny.FLAGS, "--head", "mp+", "--epochs", 2, "--batch-size", 12, "--json"]
    first, second = start_ranks(*command, "-o", "two", "--accumulate", 2, "--workers", 0)
    wanted = cli(*command, "-o", "one")
    found = json.loads(first.communicate(timeout=120)[0])
    assert second.communicate(timeout=120)[0] == ""
    assert found["metrics"] == wanted["metrics"]
    # The test split's 15 images do not divide between two ranks, and this figure would show a repeated one.
    errors = [result["calibration"]["error"]["test"]["before"] for result in (found, wanted)]
    assert errors[0] == pytest.approx(errors[1], abs=1e-5)
    one, two = tiny.weights("one"), tiny.weights("two")
    assert max(abs(one[name] - two[name]).max() for name in one) < 1e-4


def test_a_series_with_a_search_and_a_refit_on_two_ranks_equals_one_process(images, cli):
    command = ["probe", images, "--recipe", "vtab", *tiny.FLAGS, "--epochs", 2, "--batch-size", 12, "--json"]
    command += ["--seeds", 2, "--width", 32, "--no-mix", "--workers", 0]
    first, second = start_ranks(*command, "-o", "two")
    found, errors = first.communicate(timeout=120)
    assert (first.returncode, second.communicate(timeout=120)[0]) == (0, ""), errors
    assert json.loads(found)["metrics"] == cli(*command, "-o", "one")["metrics"]
    one, two = tiny.weights("one/seed1"), tiny.weights("two/seed1")
    assert tiny.relative_error(two["second_order.weight"], one["second_order.weight"]) < 1e-3


def test_two_ranks_cache_a_block_and_tune_from_it_as_one_process_does(single, cli):
    flags = [*EXTRACT, "--backbone-args", '{"depth": 2}', "--blocks", 1]
    for rank in start_ranks("extract", single, "-o", "two.h5", *flags):
        assert (rank.communicate(timeout=120), rank.returncode)[1] == 0
    cli("extract", single, "-o", "one.h5", *flags)
    assert tiny.relative_error(*(tiny.stock(Path(name), "blocks/1") for name in ("two.h5", "one.h5"))) < 1e-5
    command = ["probe", "one.h5", "--tune", "lora", "--from-block", 1, "--epochs", 1, "--train-tokens", 8]
    command += ["--width", 32, "--device", "cpu", "--precision", "fp32"]
    for rank in start_ranks(*command, "-o", "two"):
        assert (rank.communicate(timeout=120), rank.returncode)[1] == 0
    cli(*command, "-o", "one")
    one, two = tiny.weights("one"), tiny.weights("two")
    assert max(abs(one[name] - two[name]).max() for name in one) < 1e-3
