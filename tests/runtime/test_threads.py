"""Pools follow the CPU quota, and only the commands change how idle threads wait."""

import json
import os

import pytest
import tiny
import torch

import mpcache
from mpcache.export.runtime import Session
from mpcache.extraction.rows import Encoder


@pytest.fixture
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_a_quota_limits_the_threads_for_the_length_of_a_job(flat_images, model, four_threads, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    seen, start = set(), Encoder.start
    monkeypatch.setattr(Encoder, "start", lambda *all: seen.add(torch.get_num_threads()) or start(*all))
    mpcache.extract(flat_images, "c.h5", **tiny.OPTIONS)
    assert (seen, torch.get_num_threads()) == ({1}, 4)
    assert Session(model, "cpu")._session.get_session_options().intra_op_num_threads == 1


COMMAND = "main(['info', cache, '--json'], standalone_mode=False)"


@pytest.mark.parametrize(
    ("call", "load", "given", "wanted"),
    [
        ("mpcache.info(cache)", 100, {}, None),
        (COMMAND, 100, {}, "500"),
        (COMMAND, 0, {}, "10000"),
        (COMMAND, 100, {"OMP_WAIT_POLICY": "active"}, None),
    ],
)
def test_only_a_command_bounds_the_spinning(call, load, given, wanted, cache):
    script = (
        f"import psutil; psutil.cpu_percent = lambda *_, **__: [0, {load}]\n"
        f"import json, os, mpcache; from mpcache.cli.main import main; cache = {str(cache)!r}; {call}\n"
        "print(json.dumps(os.environ.get('GOMP_SPINCOUNT')))"
    )
    clean = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    assert json.loads(tiny.python("-c", script, env=clean | given).splitlines()[-1]) == wanted
