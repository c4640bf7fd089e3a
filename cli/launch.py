"""`--device cuda:all`: the same command again under PyTorch's launcher, once for each GPU."""

import os
import subprocess
import sys

import click

ALL_GPUS = "cuda:all"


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
