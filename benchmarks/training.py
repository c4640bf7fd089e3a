"""Training from a cache against training as usual."""

import math
import subprocess
import sys
from contextlib import ExitStack

import torch

import mpcache
from benchmarks import synthetic
from benchmarks.harness import Bench, build_backbone, command_result
from benchmarks.plain import PlainTrainer
from mpcache.cache.reader import Cache
from mpcache.config.training import OptimisationConfig
from mpcache.heads import HEADS
from mpcache.heads.head import Head
from mpcache.heads.objectives import Classification
from mpcache.runtime.devices import training_precision
from mpcache.runtime.host import usable_cores
from mpcache.runtime.ranks import Ranks
from mpcache.specs import Json
from mpcache.training.cached_split import CachedSplit
from mpcache.training.loop import Candidate, Loop
from mpcache.training.schedule import Schedule

PLAIN_BATCH = 64


def default_probe(bench: Bench) -> None:
    cache = Cache(bench.cache)
    dataset = cache.catalog.dataset

    def in_memory(split: str) -> list[torch.Tensor]:
        items = [item for item in dataset.items if item.split == split]
        rows = cache.catalog.rows(items)
        labels = dataset.targets(items)
        arrays = (cache.gather("summary", rows), cache.token_values(rows).astype("float32"), labels)
        return [torch.from_numpy(array).to(bench.device) for array in arrays]

    training = in_memory("train")
    (test_summary, test_tokens, test_labels) = in_memory("test")
    images = len(training[0])
    epochs = bench.sizes.plain_epochs
    reports: list[Json] = []
    plain_accuracies: list[float] = []

    def command() -> float:
        return bench.seconds(lambda: reports.append(_probe(bench, seed=len(reports))))

    def plain() -> float:
        torch.manual_seed(len(plain_accuracies))
        steps = epochs * math.ceil(images / PLAIN_BATCH)
        trainer = PlainTrainer(cache.layout.shape.token_width, len(dataset.classes), steps, bench.device)

        def fit() -> None:
            for _ in range(epochs):
                for batch in torch.randperm(images, device=bench.device).split(PLAIN_BATCH):
                    trainer.step(*(values[batch] for values in training))

        seconds = bench.seconds(fit)
        with torch.no_grad():
            logits = torch.cat(list(map(trainer.head, test_summary.split(16), test_tokens.split(16))))
        plain_accuracies.append(100 * (logits.argmax(1) == test_labels).float().mean().item())
        return seconds

    wall, baseline = bench.in_turns(command, plain)
    bench.row(
        "Default `probe`, training and search",
        "s",
        [report["seconds"]["train"] for report in reports],
        baseline,
    )
    bench.row("The whole command, with start-up and test split", "s", wall)
    bench.row("Its test top-1", "%", [100 * report["metrics"]["test"]["top1"] for report in reports])
    bench.row("The baseline's test top-1", "%", plain_accuracies)


def busy_core(bench: Bench) -> None:
    """Other programs keep half of the cores busy."""

    def training_seconds(others: int) -> float:
        with ExitStack() as running:
            for _ in range(others):
                other = running.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
                running.callback(other.kill)
            return _probe(bench)["seconds"]["train"]

    figures = bench.in_turns(lambda: training_seconds(usable_cores() // 2), lambda: training_seconds(0))
    bench.row("Default `probe` with half of the cores busy, against idle", "s", *figures)


def _probe(bench: Bench, seed: int = 0) -> Json:
    return command_result("probe", bench.cache, output=bench.work / "run", seed=seed, device=bench.device)


def training_rate(bench: Bench, split: CachedSplit, epochs: int = 1) -> float:
    """Images a second with the default settings."""
    shape = bench.sizes.noise_shape
    schedule = Schedule.of(OptimisationConfig(epochs=epochs), len(split), shape.tokens)
    head = HEADS["mp"](shape, synthetic.CLASSES)
    precision = training_precision("auto", bench.device, is_cached=True)
    seconds = bench.seconds(lambda: _train(head, split, schedule, precision))
    return epochs * len(split) / seconds


def cached_epoch(bench: Bench) -> None:
    sizes = bench.sizes
    path = synthetic.noise_cache(bench)
    split = synthetic.whole_split(bench, path)
    backbone = build_backbone(sizes.large_backbone).to(bench.device)
    name = backbone.spec.name
    side = backbone.spec.preprocessing.shape[0]
    trainer = PlainTrainer(sizes.noise_shape.token_width, synthetic.CLASSES, 10_000, bench.device)
    pixels = torch.randn(sizes.live_batch, 3, side, side, device=bench.device)
    labels = torch.randint(synthetic.CLASSES, (sizes.live_batch,), device=bench.device)

    def live(steps: int = sizes.live_steps, batch: int = sizes.live_batch) -> float:
        def run() -> None:
            for _ in range(steps):
                output = backbone.model.forward_features(pixels[:batch])
                trainer.step(output[:, 0], output[:, 1:], labels[:batch])

        return steps * batch / bench.seconds(run)

    def long_training() -> float:
        run = mpcache.probe(
            path, bench.work / "long", epochs=sizes.long_epochs, device=str(bench.device), force=True
        )
        return run["seconds"]["train"]

    live(1, sizes.live_batch if bench.device.type == "cuda" else 4)  # to warm up
    training_rate(bench, split)
    figures = bench.in_turns(lambda: training_rate(bench, split, sizes.cached_epochs), live)
    bench.row(f"A cached MP epoch against a live one, {name}", "images/s", *figures)
    if sizes.long_epochs:
        title = f"{sizes.long_epochs} epochs of {sizes.noise_images:,} images, {name}"
        bench.row(title, "s", *bench.in_turns(long_training))


def profile_step(bench: Bench) -> None:
    cache = Cache(bench.cache)
    dataset = cache.catalog.dataset
    items = [item for item in dataset.items if item.split == "train"]
    split = CachedSplit(cache, items, bench.device, Ranks(), with_tokens=True)
    schedule = Schedule.of(OptimisationConfig(epochs=2), len(items), cache.layout.shape.tokens)
    head = HEADS["mp"](cache.layout.shape, len(dataset.classes))
    steps = schedule.epochs * math.ceil(len(items) / schedule.batch_size)

    def run() -> None:
        _train(head, split, schedule, "fp32")

    run()
    bench.row(
        f"One float32 step of {schedule.batch_size} images",
        "ms",
        *bench.in_turns(lambda: 1000 * bench.seconds(run) / steps),
    )
    with torch.profiler.profile() as profile:
        run()
    clock = "self_device_time_total" if bench.device.type == "cuda" else "self_cpu_time_total"
    for event in sorted(profile.key_averages(), key=lambda event: -getattr(event, clock))[:12]:
        bench.row(f"Of which `{event.key[:60]}`", "ms", [getattr(event, clock) / steps / 1000])


def _train(head: Head, split: CachedSplit, schedule: Schedule, precision: str) -> None:
    objective = Classification(split.targets, int(split.targets.max()) + 1, balanced=False)
    loop = Loop(source=split, objective=objective, schedule=schedule, seed=0, precision=precision)
    loop.train([Candidate(head.to(split.device), head.learning_rate, schedule.config.weight_decay[0])])
