"""What a live step costs with each tuning, on ViT-B/16 with 1,000 classes."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil
import torch

from benchmarks.harness import Bench, build_backbone
from mpcache.config.training import OptimisationConfig
from mpcache.features import Batch
from mpcache.heads.building import build_head
from mpcache.heads.objectives import Classification
from mpcache.runtime.devices import training_precision
from mpcache.runtime.host import keep_freed_memory
from mpcache.runtime.ranks import Ranks
from mpcache.training.loop import Step
from mpcache.training.network import Network
from mpcache.tuning.tuned import Tuned, tuning_named
from mpcache.tuning.tuning import Start

METHODS = {
    "Linear": ("linear", None),
    "MP": ("mp", None),
    "MP+": ("mp", "psrp"),
    "SSF": ("linear", "ssf"),
    "Full": ("linear", "full"),
}
CLASSES = 1000


def live_steps(bench: Bench) -> None:
    batch = bench.sizes.tuning_batch
    steps = bench.sizes.tuning_steps
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # imported once, and not by each process
    megabytes: dict[str, list[float]] = {name: [] for name in METHODS}

    def milliseconds(name: str) -> float:
        """A process of its own, because a peak of memory cannot be forgotten."""
        with ProcessPoolExecutor(1, context) as pool:
            seconds, peak = pool.submit(_measure, bench, name, batch, steps).result()
        megabytes[name].append(peak / 1e6)
        return 1000 * seconds

    times = dict(zip(METHODS, bench.in_turns(*(partial(milliseconds, n) for n in METHODS)), strict=True))
    for name in METHODS:
        bench.row(f"{name}: a step of {batch} images, against full tuning", "ms", times[name], times["Full"])
        bench.row(f"{name}: peak memory", "MB", megabytes[name], megabytes["Full"])


def _measure(bench: Bench, name: str, batch_size: int, steps: int) -> tuple[float, int]:
    """Seconds a step, and the peak bytes of weights, activations and optimiser."""
    keep_freed_memory()
    (head_name, tuning) = METHODS[name]
    device = bench.device
    idle = psutil.Process().memory_info().rss
    backbone = build_backbone(bench.sizes.large_backbone)
    shape = backbone.measure()
    side = backbone.spec.preprocessing.shape[0]
    body = Tuned(backbone, tuning_named(tuning, {}), Start.FRESH) if tuning else backbone
    network = Network(body, build_head(head_name, shape, CLASSES, {})).to(device).train()
    batch = Batch(
        torch.randint(256, (batch_size, side, side, 3), dtype=torch.uint8, device=device),
        torch.randint(CLASSES, (batch_size,), device=device),
    )
    step = Step(
        network,
        Classification(batch.targets, CLASSES, balanced=False),
        OptimisationConfig(),
        OptimisationConfig.weight_decay[0],
        training_precision("auto", device, is_cached=False),
        Ranks(),
    )

    def run() -> None:
        for _ in range(steps):
            step(batch)

    step(batch)
    seconds = bench.seconds(run) / steps
    if device.type == "cuda":
        return seconds, torch.cuda.max_memory_allocated(device)
    return seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle
