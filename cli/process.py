"""The command's process: its settings, and its relaunch on several GPUs."""

import atexit
import gc
import os
import subprocess
import sys

import click
import psutil

# By default, an idle PyTorch thread spins 300,000 times before it sleeps. If another program needs a core,
# that takes the time of the very thread that it waits for. But waking up costs time too.
SPINS_ON_IDLE_MACHINE = 10_000
SPINS_ON_BUSY_MACHINE = 500
SECONDS_TO_WATCH = 0.05
BUSY_PERCENT_OF_A_CORE = 50
NEW_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # importing PyTorch and exporting make millions, but little garbage
ALL_GPUS = "cuda:all"


def tune_process() -> None:
    """Call this before PyTorch is imported."""
    if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        is_busy = sum(psutil.cpu_percent(SECONDS_TO_WATCH, percpu=True)) >= BUSY_PERCENT_OF_A_CORE
        os.environ["GOMP_SPINCOUNT"] = str(SPINS_ON_BUSY_MACHINE if is_busy else SPINS_ON_IDLE_MACHINE)
    gc.set_threshold(NEW_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would search them all once more on its way out


def spread_over_gpus(device: str) -> str:
    """The device for this process. Does not return in the process that launches the others."""
    if device != ALL_GPUS:
        return device
    if "LOCAL_RANK" not in os.environ:
        import torch

        if (count := torch.cuda.device_count()) > 1:
            click.get_current_context().exit(relaunch(count, sys.argv[1:]))
    return "cuda"


def relaunch(processes: int, arguments: list[str]) -> int:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # After `--`, the launcher does not mistake our options for abbreviations of its own.
    return subprocess.call([*launcher, f"--nproc-per-node={processes}", "-m", "--", "mpcache", *arguments])
