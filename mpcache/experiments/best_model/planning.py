"""What `fit` measures before it starts, and what it then extracts."""

import math
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from mpcache import files
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.blocks import blocks_of
from mpcache.cache.formats import store_at
from mpcache.cache.row_files import RowFiles
from mpcache.config.jobs import ExtractConfig
from mpcache.data.dataset import Dataset
from mpcache.data.loader import Loader, Request, default_workers
from mpcache.devices import Hardware, backbone_batch_size, computing_in, resolve_precision
from mpcache.errors import MpcacheError
from mpcache.progress import log
from mpcache.training.stopwatch import Stopwatch
from mpcache.tuning.tuned import supported_tunings

# An export traces each module and then passes images through the model, to check it.
EXPORT_SECONDS, SECONDS_PER_MODULE, CHECKED_IMAGES = 5.0, 0.05, 80
FEWEST_BLOCKS_FOR_TWO = 6
DECODED_IMAGES = 8
DISK_SHARE = 0.8
SMALLEST_SIDE, USUAL_STRIDE = 56, 32


class BackboneFacts(NamedTuple):
    seconds_per_image: float
    export_seconds: float
    tunings: list[str]

    @classmethod
    def measure(cls, backbone: Backbone, precision: str, device: torch.device) -> Self:
        side, count = backbone.spec.preprocessing.crop, backbone_batch_size(device)
        images = torch.zeros(count, side, side, 3, dtype=torch.uint8, device=device)
        backbone.measure()  # it refuses a size that the model cannot take
        stopwatch, seconds = Stopwatch(device), []
        with torch.no_grad(), computing_in(resolve_precision(precision, device), device):
            for _ in range(2):  # the first pass may choose its kernels
                with stopwatch.running():
                    backbone.to(device)(images)
                seconds.append(stopwatch.read() / count)
        tracing = EXPORT_SECONDS + SECONDS_PER_MODULE * len(list(backbone.modules()))
        backbone.cpu()
        return cls(min(seconds), tracing + CHECKED_IMAGES * min(seconds), supported_tunings(backbone))


def with_middle_blocks(config: ExtractConfig, backbone: Backbone, images: int, cache: Path) -> ExtractConfig:
    """By default, keep the blocks at one and two thirds of the depth, or the last stage but one."""
    blocks = blocks_of(backbone.model, backbone.spec.preprocessing.crop)
    if config.cache.blocks or blocks is None or (depth := len(blocks)) < 2:
        return config
    numbers = (round(depth / 3), round(2 * depth / 3)) if depth >= FEWEST_BLOCKS_FOR_TWO else (depth - 1,)
    if config.cache.dtype != "float32" and backbone.overflows_float16(numbers):
        log.warning(
            "No middle block is tried, since their values overflow float16. --dtype float32 allows them."
        )
        return config
    shape = backbone.measure()
    values = shape.tokens * shape.token_width + sum(
        b.tokens * b.width for b in backbone.measure_blocks(numbers)
    )
    needed = images * (1 + config.cache.views) * values * (4 if config.cache.dtype == "float32" else 2)
    if needed > DISK_SHARE * shutil.disk_usage(cache.parent).free + files.size_on_disk(cache):
        log.warning("No middle block is tried, since the cache would then take %s.", files.size_text(needed))
        return config
    return replace(config, cache=replace(config.cache, blocks=numbers))


def extraction_seconds(
    config: ExtractConfig,
    dataset: Dataset,
    backbone: Backbone,
    facts: BackboneFacts,
    hardware: Hardware,
    cache: Path,
) -> float:
    """Estimate the time for the images that the cache lacks."""
    rows = sum(1 + config.cache.views * (item.split in ("", "train")) for item in dataset.items)
    if not (config.execution.force or files.is_vacant(cache)):
        catalog = store_at(cache).read_catalog()
        if set(config.cache.blocks) <= {*catalog.layout.block_numbers, catalog.layout.depth}:
            rows -= int(RowFiles(store_at(cache), catalog).written().sum())
    sample = [dataset.items[i] for i in np.linspace(0, len(dataset.items) - 1, DECODED_IMAGES, dtype=int)]
    started = time.perf_counter()
    Loader(dataset.reader, backbone.spec.preprocessing, rule_is_fixed=True).load(
        [Request(i.path) for i in sample]
    )
    decoding = (time.perf_counter() - started) / len(sample)
    workers = default_workers(hardware.is_accelerated) if hardware.workers is None else hardware.workers
    return max(0, rows) * max(facts.seconds_per_image, decoding / max(1, workers))


def too_little_time(backbone: Backbone, extraction: float, others: float, limit: float) -> MpcacheError:
    """The refusal of a limit, with the image size that would fit. Time grows with the number of pixels."""
    remedy = (
        f"Give no limit, or one well above {math.ceil(extraction + others):,} so that training has time too"
    )
    if extraction < 1:
        return MpcacheError(
            f"Starting and exporting take about {others:,.0f} s, more than --time-limit {limit:g}. {remedy}."
        )
    side = backbone.spec.preprocessing.crop
    stride = getattr(getattr(backbone.model, "patch_embed", None), "patch_size", [USUAL_STRIDE])[0]
    share = 0.7 * max(0.0, limit - others) / max(extraction, 1e-9)  # the rest is for training
    if SMALLEST_SIDE <= (smaller := int(side * math.sqrt(share)) // stride * stride) < side:
        shorter = extraction * (smaller / side) ** 2
        remedy += f". With --img-size {smaller}, extraction would take about {shorter:,.0f} s"
    else:
        remedy += f". No smaller --img-size of {backbone.spec.name} would fit"
    return MpcacheError(
        f"Extraction would take about {extraction:,.0f} s, and starting and exporting {others:,.0f} s, which "
        f"passes --time-limit {limit:g}. {remedy}."
    )
