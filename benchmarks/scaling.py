"""How extraction's time and memory grow with the number of images, with a backbone that costs little."""

import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.harness import FORMATS, Bench, mpcache_command
from benchmarks.sizes import TINY_BACKBONE


def growth(bench: Bench) -> None:
    for size in bench.sizes.scaling_images:
        source = _noise_images(bench.work / f"noise-{size}", size)
        for suffix in list(FORMATS.values())[: bench.sizes.scaling_formats]:
            command = mpcache_command(
                "extract", source, output=f"{source}{suffix}", device=bench.device, **TINY_BACKBONE
            )
            seconds, megabytes = zip(
                *(_watch([*command, "--force"]) for _ in range(bench.sizes.repeats)), strict=True
            )
            bench.row(f"{size:,} images to {suffix}", "s", list(seconds))
            bench.row("Peak memory outside the page cache", "MB", list(megabytes))
            bench.row(
                "Again, with nothing to do", "s", [_watch(command)[0] for _ in range(bench.sizes.repeats)]
            )


def _noise_images(root: Path, count: int) -> Path:
    if not root.exists():
        for number, pixels in enumerate(
            np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)
        ):
            (folder := root / str(number % min(100, count // 4))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return root


def _watch(command: list[str]) -> tuple[float, float]:
    """Wall seconds, and the peak anonymous memory of the process and its workers."""
    started = time.perf_counter()
    peak = 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            usage = [member.memory_info() for member in (process, *process.children())]
            peak = max(peak, sum(memory.rss - memory.shared for memory in usage))
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak / 1e6
