"""How fast images can reach a backbone, and its features the disk. This limits extraction on a GPU."""

import io
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import mpcache
from benchmarks.harness import SUFFIX, Bench, build_backbone
from benchmarks.synthetic import distinct_copies
from mpcache.cache.rows import Arriving
from mpcache.data.formats import pillow_settings
from mpcache.data.images.decoding import decode
from mpcache.data.images.loader import fit
from mpcache.data.images.workers import default_workers
from mpcache.data.listing import find_images
from mpcache.extraction import extractor
from mpcache.extraction.rows import Encoder
from mpcache.runtime import files
from mpcache.specs import Json, Preprocessing

GPU_BATCH = 128
PHOTO_SIZES = ((500, 375), (1920, 1080), (4000, 3000))
PHOTO_QUALITY = 92
SENSOR_NOISE = 3
# It takes the resized and the cropped side, reads paths from its input, and prints its seconds.
BARE_DECODER = """
import sys, time, numpy
from PIL import Image
side, crop = map(int, sys.argv[1:])
paths, started = sys.stdin.read().splitlines(), time.perf_counter()
for path in paths:
    image = Image.open(path).convert("RGB")
    size = [length * side // min(image.size) for length in image.size]
    numpy.asarray(image.resize(size, Image.Resampling.BICUBIC).crop((0, 0, crop, crop)))
print(time.perf_counter() - started)
"""


def free_backbone(bench: Bench) -> None:
    """Time all of `extract` after the backbone is loaded: starting workers, hashing, decoding and writing."""
    options = bench.sizes.backbone
    workers = max(1, default_workers(accelerated=True))
    table, paths = distinct_copies(bench, bench.sizes.pipeline_images)
    backbone = build_backbone(options)
    shape = backbone.measure()
    rule = backbone.spec.preprocessing
    features: dict[str, np.ndarray] = {
        "summary": np.ones((GPU_BATCH, shape.summary_width), np.float32),
        "tokens": np.ones((GPU_BATCH, shape.tokens, shape.token_width), np.float16),
    }
    main_thread: list[float] = []
    all_threads: list[float] = []

    def start(encoder: Encoder, pixels: np.ndarray, *_: object) -> Arriving:
        return lambda: {name: values[: len(pixels)] for name, values in features.items()}

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.thread_time(), time.process_time()])

    def ours() -> float:
        began = []
        begin_update = extractor.begin_update

        def timed(*arguments: Any) -> Any:
            began.append(clocks())
            return begin_update(*arguments)

        cache = bench.work / f"pipeline{SUFFIX}"
        settings: Json = {"batch_size": GPU_BATCH, "workers": workers, "val_fraction": 0, "device": "cpu"}
        with mock.patch.object(Encoder, "start", start), mock.patch.object(extractor, "begin_update", timed):
            mpcache.extract(table, cache, resize_mode="shortest", **settings, **options)  # with no pilot
        wall, of_main, of_all = (len(paths) / (clocks() - began[0])).tolist()
        main_thread.append(of_main)
        all_threads.append(of_all)
        files.remove(cache)
        return wall

    rates = bench.in_turns(ours, lambda: _bare_speed(paths, rule, workers))
    bench.row(f"`extract` with a free backbone, against {workers} bare decoders", "images/s", *rates)
    bench.row("What the CPU time of its main thread allows", "images/s", main_thread)
    bench.row("The same, with its writing threads on the same core", "images/s", all_threads)


def _bare_speed(paths: list[Path], rule: Preprocessing, workers: int) -> float:
    def seconds(share: list[Path]) -> float:
        command = [sys.executable, "-c", BARE_DECODER, str(rule.resize), str(rule.crop)]
        return float(subprocess.check_output(command, input="\n".join(map(str, share)), text=True))

    with ThreadPoolExecutor(workers) as pool:
        return len(paths) / max(pool.map(seconds, (paths[first::workers] for first in range(workers))))


def preparing_photos(bench: Bench) -> None:
    for size in PHOTO_SIZES:
        _preparing(bench, size)


def _preparing(bench: Bench, size: tuple[int, int]) -> None:
    """The photos are the dataset's, brought to this size, with noise like a camera's."""
    ours = build_backbone(bench.sizes.backbone).spec.preprocessing
    plain = replace(ours, reduce_jpeg_above=None, fast_resize=False)
    random = np.random.default_rng(0)
    photos = []
    for name in find_images(bench.data)[: bench.sizes.large_photos]:
        pixels = np.asarray(Image.open(bench.data / name).convert("RGB").resize(size))
        noisy = pixels + SENSOR_NOISE * random.standard_normal((*pixels.shape[:2], 1), np.float32)
        file = io.BytesIO()
        Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=PHOTO_QUALITY)
        photos.append(file.getvalue())
    photos *= math.prod(PHOTO_SIZES[-1]) // math.prod(size)

    def milliseconds(rule: Preprocessing) -> float:
        with pillow_settings():  # once for a batch, as the loader does
            seconds = bench.seconds(lambda: [fit(decode(photo, rule).image, rule) for photo in photos])
        return 1000 * seconds / len(photos)

    figures = bench.in_turns(lambda: milliseconds(ours), lambda: milliseconds(plain))
    bench.row(f"Preparing a JPEG of {size[0]} by {size[1]}, against Pillow at full scale", "ms", *figures)
