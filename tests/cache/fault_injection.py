"""Stops a command at seeded moments, runs it again, and compares the cache with an undisturbed one.

Usage: fault_injection.py SUFFIX SCENARIO TRIALS, in an empty folder. It prints one JSON line a trial.
Each attempt is a fork of this process, which saves importing torch a hundred times.
"""

import errno
import io
import json
import os
import random
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

import tiny
import torch

import mpcache
import mpcache.api.extract
from mpcache.cli.main import main

PAGE = 4096
FAULTS = ["kill", "kill-in-write", "kill-on-timer", "ctrl-c", "disk-full", "kill", "kill-in-write"]


class Saboteur:
    """Counts the calls that change the disk, and strikes at one of them."""

    def __init__(self, fault, moment):
        self.fault, self.moment, self.calls, self.writes = fault, moment, 0, 0
        for name in ("fsync", "rename", "replace", "unlink", "rmdir", "mkdir", "truncate"):
            setattr(os, name, self.guarded(getattr(os, name), needs_space=name in ("mkdir", "fsync")))
        real_open = io.open

        def guarded_open(file, mode="r", *arguments, **options):
            if mode not in ("wb", "r+b"):
                return real_open(file, mode, *arguments, **options)
            return GuardedFile(real_open(file, mode, buffering=0), self)

        io.open = guarded_open

    def guarded(self, function, needs_space):
        def call(*arguments, **options):
            self.step(needs_space)
            return function(*arguments, **options)

        return call

    def step(self, needs_space):
        self.calls += 1
        if self.fault == "disk-full" and needs_space and self.calls >= self.moment:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if self.calls == self.moment and self.fault in ("kill", "ctrl-c"):
            os.kill(os.getpid(), signal.SIGKILL if self.fault == "kill" else signal.SIGINT)


class GuardedFile(io.BufferedRandom):
    def __init__(self, raw, saboteur):
        super().__init__(io.FileIO(os.dup(raw.fileno()), "r+"))
        raw.close()
        self.saboteur = saboteur

    def write(self, data):
        data, saboteur = bytes(data), self.saboteur
        saboteur.step(needs_space=True)
        # The kernel copies page by page, and looks for a fatal signal between pages.
        boundaries = range(PAGE - self.tell() % PAGE, len(data), PAGE)
        saboteur.writes += bool(boundaries)
        if saboteur.fault == "kill-in-write" and boundaries and saboteur.writes == saboteur.moment:
            super().write(data[: boundaries[len(boundaries) // 2]])
            self.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        count = super().write(data)
        self.flush()
        return count


def in_fork(work):
    """The exit status, and what `work` returned."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        status = 0
        try:
            os.write(writing, json.dumps(work()).encode())
        except SystemExit as stop:
            status = stop.code
        except BaseException:
            traceback.print_exc()
            status = 99
        os._exit(status)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        answer = pipe.read()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), json.loads(answer or "null")


def attempt(command, fault=None, moment=None):
    def work():
        started, saboteur = time.monotonic(), Saboteur(fault, moment)
        sys.stdout = io.StringIO()
        if fault == "kill-on-timer":  # SIGALRM ends the process as abruptly as SIGKILL
            signal.setitimer(signal.ITIMER_REAL, moment)
        try:
            main([*command, "--json"])
        except SystemExit as stop:
            if stop.code:
                raise
        counts = {"calls": saboteur.calls, "writes": saboteur.writes, "seconds": time.monotonic() - started}
        return json.loads(sys.stdout.getvalue()) | counts

    return in_fork(work)


def survey_of_wreck(cache):
    """How many images the stopped command left with features, and whether a reader takes the cache."""
    from mpcache.cache.reader import Cache

    try:
        report = mpcache.verify(cache)
    except mpcache.MpcacheError:
        report = None
    try:
        opens = bool(Cache(cache))
    except mpcache.MpcacheError:
        opens = False
    if not report:
        return {"opens": opens, "sound": False, "missing": None}
    assert not any("fail" in problem or "altered" in problem for problem in report["problems"]), report
    return {"opens": opens, "sound": not report["damaged"], "missing": len(report["damaged"])}


def restore(start, cache):
    shutil.rmtree(cache.parent, ignore_errors=True)
    shutil.copytree(start, cache.parent)


def run_trials(suffix, scenario, trials):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    root, cache, start = Path("data"), Path(f"out/cache{suffix}"), Path("start")
    extract = ["extract", str(root), "-o", str(cache), *tiny.FLAGS, "--workers", "0", "--dtype", "float32"]
    extract += ["--backbone-args", '{"depth": 3}', "--blocks", "1"] if scenario == "blocks" else []
    cache.parent.mkdir()
    if scenario != "fresh":
        tiny.class_folders(root, 20, 5000)
        assert attempt(extract)[0] == 0
        for path in sorted(root.rglob("*.png"))[::7]:
            path.unlink()
    tiny.class_folders(root, 90)
    cut = tiny.save(tiny.picture(9000), root / "green/0100-cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-200])
    if scenario == "compact":
        assert attempt(extract)[0] == 0
    shutil.copytree(cache.parent, start)
    command = {"compact": ["compact", str(cache)], "blocks": [*extract, "--blocks", "2"]}.get(
        scenario, extract
    )

    status, undisturbed = attempt(command)
    assert status == 0
    wanted, draw = tiny.contents(cache.parent), random.Random(0)
    for trial in range(trials):
        restore(start, cache)
        fault = FAULTS[trial % len(FAULTS)]
        moment = {
            "kill-in-write": draw.randint(1, undisturbed["writes"]),
            "kill-on-timer": draw.uniform(0.3, 1) * undisturbed["seconds"],
        }.get(fault, draw.randint(1, undisturbed["calls"]))
        status, _ = attempt(command, fault, moment)
        _, wreck = in_fork(lambda: survey_of_wreck(cache))
        resumed_status, resumed = attempt(command)
        outcome = {"fault": fault, "moment": moment, "status": status, "wreck": wreck}
        outcome |= {"resumed": resumed_status, "redone": (resumed or {}).get("extracted")}
        print(json.dumps(outcome | {"identical": tiny.contents(cache.parent) == wanted}), flush=True)


if __name__ == "__main__":
    run_trials(sys.argv[1], sys.argv[2], int(sys.argv[3]))
