"""Set MPCACHE_FAULT_TRIALS=70 for the long version."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import pytest
import tiny
from forks import Fork

import mpcache

TRIALS = int(os.environ.get("MPCACHE_FAULT_TRIALS", 5))  # one of each kind
CLEAN_ENDS = {"ctrl-c": (0, 130), "disk-full": (0, 1)}


@pytest.mark.parametrize("scenario", ["fresh", "update", "compact", "blocks"])
@pytest.mark.parametrize("suffix", [".zarr", ".h5"])
def test_a_stopped_command_resumes_to_the_same_bytes(suffix, scenario):
    process = Fork(Path(__file__).with_name("fault_injection.py"), suffix, scenario, TRIALS)
    output, errors = process.communicate(timeout=60 * TRIALS)
    assert process.returncode == 0, errors
    trials = [json.loads(line) for line in output.splitlines()]
    print(f"{sum(t['status'] < 0 for t in trials)} killed, {sum(t['status'] > 0 for t in trials)} stopped")
    assert sum(trial["status"] != 0 for trial in trials) > TRIALS / 2
    for trial in trials:
        assert (trial["resumed"], trial["identical"]) == (0, True), trial
        assert trial["status"] in CLEAN_ENDS.get(trial["fault"], (0, -signal.SIGKILL, -signal.SIGALRM)), trial
        assert trial["wreck"]["opens"] == trial["wreck"]["sound"], trial
        if trial["wreck"]["missing"] and scenario != "compact":
            assert trial["redone"] <= trial["wreck"]["missing"], trial


@pytest.mark.parametrize("folder", [1, 16])
def test_ctrl_c_while_zarr_writes_on_its_threads_leaves_nothing(folder, images, tmp_path, monkeypatch, cli):
    made, mkdir = count(1), os.mkdir

    def interrupting(path, *arguments):
        if threading.current_thread() is not threading.main_thread() and next(made) == folder:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
        mkdir(path, *arguments)

    monkeypatch.setattr(os, "mkdir", interrupting)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        cli("extract", images, "-o", "c.zarr", *tiny.FLAGS, status=130)
    finally:
        signal.signal(signal.SIGINT, earlier)
    time.sleep(0.2)  # for any thread that is still writing
    assert not list(tmp_path.iterdir())


def workers_of(process):
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.NoSuchProcess):
            if "LokyProcess" in " ".join(child.cmdline()):
                yield child


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_real_command_keeps_its_work_and_leaves_no_workers(stop, tmp_path):
    root = tiny.class_folders(tmp_path / "data", 150)
    flags = [*tiny.FLAGS, "--workers", "2", "--batch-size", "1", "--force"]
    command = [sys.executable, "-m", "mpcache", "extract", root, "-o", "c.zarr", *flags]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heed
    ) as process:
        records = tmp_path / "c.zarr/checksums/c.0.0"
        workers = set()
        while len(workers) < 2 or not (records.exists() and any(records.read_bytes())):
            assert process.poll() is None
            for worker in set(workers_of(process)) - workers:  # deaf to Ctrl-C even while they start
                worker.send_signal(signal.SIGINT)
                workers.add(worker)
            time.sleep(0.005)
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        errors = process.stderr.read()  # ends only once every worker has closed it too
    assert "Traceback" not in errors
    with pytest.raises(mpcache.MpcacheError, match=r"incomplete.*same `mpcache extract` command"):
        mpcache.probe("c.zarr")
    assert 0 < mpcache.extract(root, "c.zarr", force=True, **tiny.OPTIONS)["reused"] < 450
