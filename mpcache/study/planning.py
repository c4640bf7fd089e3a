"""What `fit` measures before it starts, and what it then extracts."""

import math
import shutil
import time
from dataclasses import replace
from typing import NamedTuple, Self

import torch

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.blocks import find_blocks
from mpcache.backbones.loading import load_backbone
from mpcache.cache.reader import store_at
from mpcache.cache.rows import RowFiles
from mpcache.config.inputs import RANDOM_WEIGHTS, BackboneConfig
from mpcache.config.jobs import ExtractConfig
from mpcache.data.images.loader import Loader, Request
from mpcache.data.images.workers import default_workers
from mpcache.data.scan import with_any_window
from mpcache.extraction.defaults import PILOT_BUDGET, runs_pilot
from mpcache.extraction.extractor import Extraction
from mpcache.runtime import files
from mpcache.runtime.devices import backbone_batch_size, computing_in, resolve_precision
from mpcache.runtime.progress import log
from mpcache.specs import COMPACT, make_size, sides, size_text
from mpcache.study.serving_cost import fastest_pass
from mpcache.tuning.tuned import supported_tunings

# An export traces each module and then passes images through the model, to check it.
EXPORT_SECONDS = 4.0
SECONDS_PER_MODULE = 0.03
CHECKED_IMAGES = 25

MOST_STAGES = 5  # with more, a backbone's blocks are single layers
DISK_FRACTION = 0.8  # of the free space, which the cache may take
DECODED_IMAGES = 8  # to time the decoding

SMALLEST_SIDE = 56
USUAL_STRIDE = 32
SMALL_BACKBONE = "mobilenetv3_small_100"
FRACTION_FOR_EXTRACTION = 0.7  # the most of the time limit that leaves enough for training heads


class BackboneCost(NamedTuple):
    seconds_per_image: float
    export_seconds: float
    tunings: list[str]

    @classmethod
    def measure(cls, backbone: Backbone, precision: str, device: torch.device) -> Self:
        shape = backbone.spec.preprocessing.shape
        count = backbone_batch_size(device)
        images = torch.zeros(count, *shape, dtype=torch.uint8, device=device)
        backbone.measure()  # it refuses a size that the model cannot take
        backbone.to(device)
        with torch.no_grad(), computing_in(resolve_precision(precision, device), device):
            seconds = fastest_pass(backbone, images, 2, device) / count  # the first may choose its kernels
        backbone.cpu()
        on_cpu = seconds
        if device.type != "cpu":  # an export is traced, and its reference computed, on the CPU
            with torch.no_grad():
                on_cpu = fastest_pass(backbone, images[:1].cpu(), 2, torch.device("cpu"))
        tracing = EXPORT_SECONDS + SECONDS_PER_MODULE * len(list(backbone.modules()))
        return cls(seconds, tracing + CHECKED_IMAGES * on_cpu, supported_tunings(backbone))


def middle_blocks(depth: int) -> tuple[int, ...]:
    """Those at one and two thirds of the depth, or the two stages before the last, but never the first."""
    if depth > MOST_STAGES:
        return round(depth / 3), round(2 * depth / 3)
    return (depth - 2, depth - 1) if depth > 3 else (depth - 1,)


def with_storage_that_fits(extraction: Extraction) -> ExtractConfig:
    """Keep the middle blocks. If the disk is too small, turn to compact, and only then drop them."""
    config = extraction.config
    plain = config.cache
    path = extraction.store.path
    rows = len(extraction.dataset.items) * (1 + plain.views)
    room = DISK_FRACTION * shutil.disk_usage(path.parent).free + files.size_on_disk(path)
    whole = replace(plain, blocks=plain.blocks or _default_blocks(extraction.backbone, plain.dtype))
    options = [whole, plain]
    if "dtype" not in config.requested:  # an existing cache has requested its own
        options = [whole, replace(whole, dtype=COMPACT), replace(plain, dtype=COMPACT)]
    sizes = [rows * extraction.layout(option).row_bytes for option in options]
    chosen = next((option for option, size in zip(options, sizes, strict=True) if size <= room), options[-1])
    if chosen.dtype != whole.dtype:
        log.warning("The cache is compact, since it would otherwise take %s.", files.size_text(sizes[0]))
    if chosen.blocks != whole.blocks:
        log.warning(
            "No middle block is tried, since the cache would then take %s.", files.size_text(sizes[-2])
        )
    return replace(config, cache=chosen)


def _default_blocks(backbone: Backbone, dtype: str) -> tuple[int, ...]:
    blocks = find_blocks(backbone.model, backbone.spec.preprocessing.crop)
    if blocks is None or len(blocks) < 2:
        return ()
    numbers = middle_blocks(len(blocks))
    if dtype not in ("float32", COMPACT) and backbone.overflows_float16(numbers):
        log.warning(
            "No middle block is tried, since their values overflow float16. --dtype float32 allows them."
        )
        return ()
    return numbers


class Workload(NamedTuple):
    """The images and views that are to be extracted, with the pilot's."""

    rows: int
    missing: int  # those of them that the cache lacks
    decoding_seconds: float  # for one image, with all the workers at it

    @classmethod
    def of(cls, extraction: Extraction) -> Self:
        config = extraction.config
        dataset = extraction.dataset
        backbone = extraction.backbone
        hardware = extraction.hardware
        cache = extraction.store.path
        rows = sum(1 + config.cache.views * (item.split in ("", "train")) for item in dataset.items)
        missing = rows
        if not files.is_vacant(cache) and (extraction.resumes or not config.execution.force):
            extraction.store.recover()
            catalog = store_at(cache).read_catalog()
            if set(config.cache.blocks) <= {*catalog.layout.block_numbers, catalog.layout.depth}:
                missing = max(0, rows - int(RowFiles(store_at(cache), catalog).written().sum()))
        if extraction.chooses_defaults and runs_pilot(backbone.spec.preprocessing, config.requested):
            pilot = 2 * min(PILOT_BUDGET, sum(item.split != "test" for item in dataset.items))
            rows += pilot
            missing += pilot
        loader = Loader(dataset.reader, with_any_window(backbone.spec.preprocessing), window_is_fixed=True)
        step = math.ceil(len(dataset.items) / DECODED_IMAGES)
        sample = [Request(item.path) for item in dataset.items[::step]]
        loader.load(sample[:1])  # this imports the decoders
        started = time.perf_counter()
        loader.load(sample)
        workers = default_workers(hardware.is_accelerated) if hardware.workers is None else hardware.workers
        return cls(rows, missing, (time.perf_counter() - started) / len(sample) / max(1, workers))

    def seconds(self, rows: int, backbone_seconds: float) -> float:
        return rows * max(backbone_seconds, self.decoding_seconds)


def faster_extraction(
    workload: Workload, backbone: Backbone, cost: BackboneCost, available: float, device: torch.device
) -> str:
    """Name a smaller image size, or else a smaller backbone, that would fit in `available` seconds."""
    size = backbone.spec.preprocessing.crop
    budget = FRACTION_FOR_EXTRACTION * available
    side = min(sides(size))
    stride = getattr(getattr(backbone.model, "patch_embed", None), "patch_size", [USUAL_STRIDE])[0]
    for smaller in range((side - 1) // stride * stride, SMALLEST_SIDE - 1, -stride):
        # The backbone's time grows with the number of pixels.
        seconds = workload.seconds(workload.rows, cost.seconds_per_image * (smaller / side) ** 2)
        if seconds <= budget:
            height, width = (length * smaller // side // stride * stride for length in sides(size))
            advised = size_text(make_size(height, width))
            return f"With --img-size {advised}, extraction would take about {seconds:,.0f} s."
    small = load_backbone(BackboneConfig(backbone=SMALL_BACKBONE, weights=RANDOM_WEIGHTS))
    seconds = workload.seconds(workload.rows, BackboneCost.measure(small, "auto", device).seconds_per_image)
    if seconds <= budget:
        return f"With --backbone {SMALL_BACKBONE}, extraction would take about {seconds:,.0f} s."
    return "No smaller image size or backbone would fit."
