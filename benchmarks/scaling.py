"""How time and memory grow with the number of images, with a backbone that costs little."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import mpcache
from benchmarks.harness import FORMATS, Bench, mpcache_command
from benchmarks.sizes import TINY_BACKBONE
from benchmarks.synthetic import CLASSES, write_made_up
from mpcache.cache.reader import Cache
from mpcache.data.dataset import Dataset, Item
from mpcache.data.images.samples import FileReader
from mpcache.runtime import files

NEW_IMAGES = 100
LINKS_TO_A_FILE = 1000  # file systems limit them


def growth(bench: Bench) -> None:
    for size in bench.sizes.scaling_images:
        source = _noise_images(bench.work / f"noise-{size}", size)
        for suffix in list(FORMATS.values())[: bench.sizes.scaling_formats]:
            command = mpcache_command(
                "extract", source, output=f"{source}{suffix}", device=bench.device, **TINY_BACKBONE
            )
            seconds, megabytes = zip(
                *(watch([*command, "--force"]) for _ in range(bench.sizes.repeats)), strict=True
            )
            bench.row(f"{size:,} images to {suffix}", "s", list(seconds))
            bench.row("Peak memory outside the page cache", "MB", list(megabytes))
            bench.row(
                "Again, with nothing to do", "s", [watch(command)[0] for _ in range(bench.sizes.repeats)]
            )


def many_rows(bench: Bench) -> None:
    """Each command once, on compact caches of made-up features. The head is narrow, and has one epoch."""
    real = _noise_images(bench.work / "real", NEW_IMAGES)
    template = bench.work / "template.zarr"
    mpcache.extract(real, template, dtype="compact", **TINY_BACKBONE)
    for size in bench.sizes.many_rows:
        folder = bench.work / f"rows-{size}"
        source = folder / "images"
        cache = folder / "cache.zarr"
        files.remove(folder)
        write_made_up(
            cache, Cache(template), _linked_images(source, real, size), Cache(template).layout.shape
        )
        commands = {
            "Grouping look-alikes, by extract": mpcache_command("extract", source, output=cache),
            "info": mpcache_command("info", cache),
            "verify": mpcache_command("verify", cache),
            "probe": mpcache_command("probe", cache, output=folder / "run", epochs=1, width=64),
            "audit": mpcache_command("audit", cache, output=folder / "audit"),
        }
        for title, command in commands.items():
            _report(bench, f"{title}, {size:,} rows", command)
        shutil.copytree(real, source, dirs_exist_ok=True)
        _report(
            bench, f"Adding {NEW_IMAGES} to {size:,} rows", mpcache_command("extract", source, output=cache)
        )


def _report(bench: Bench, title: str, command: list[str]) -> None:
    seconds, megabytes = watch(command)
    bench.row(title, "s", [seconds])
    bench.row("Peak memory outside the page cache", "MB", [megabytes])


def _linked_images(root: Path, real: Path, count: int) -> Dataset:
    """Links to a few files, with made-up hashes. Their stamps are true, so none of them is read."""
    random = np.random.default_rng(0)
    classes = min(CLASSES, count // 10)
    for label in range(classes):
        (root / str(label)).mkdir(parents=True)
    paths = [f"{number % classes}/linked{number}.jpg" for number in range(count)]
    image = next(real.glob("*/*.jpg"))
    for start in range(0, count, LINKS_TO_A_FILE):
        first = shutil.copyfile(image, root / paths[start])
        for path in paths[start + 1 : start + LINKS_TO_A_FILE]:
            os.link(first, f"{root}/{path}")
    stamp = FileReader(root).stamp
    items = [
        Item(path, path.split("/")[0], "train", "", True, random.bytes(16), stamp(path)) for path in paths
    ]
    items[0] = items[0]._replace(lookalike=1)  # or extract would read every file, to look for patients
    return Dataset(root, items)


def _noise_images(root: Path, count: int) -> Path:
    if not root.exists():
        for number, pixels in enumerate(
            np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), np.uint8)
        ):
            (folder := root / str(number % min(100, count // 4))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return root


def watch(command: list[str]) -> tuple[float, float]:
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
