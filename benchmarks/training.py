"""Training from a cache against training as usual."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import timm
import torch

import mpcache
from benchmarks import synthetic
from benchmarks.harness import Bench, row
from benchmarks.plain import PlainTrainer
from mpcache.cache.reader import Cache
from mpcache.devices import training_precision
from mpcache.heads import HEADS
from mpcache.heads.head import Head
from mpcache.heads.objectives import Classification
from mpcache.ranks import Ranks
from mpcache.training.cached_split import CachedSplit
from mpcache.training.loop import Loop, Trainee
from mpcache.training.regimen import Overrides, Regimen

PLAIN_BATCH, PLAIN_EPOCHS = 64, 20


def default_probe(bench: Bench) -> None:
    cache = Cache(bench.cache)
    dataset = cache.catalog.dataset

    def in_memory(split: str) -> list[torch.Tensor]:
        items = [item for item in dataset.items if item.split == split]
        rows, labels = (
            cache.catalog.rows(items),
            dataset.targets.encode([item.label for item in items]),
        )
        arrays = (cache.gather("summary", rows), cache.token_values(rows), labels)
        return [torch.from_numpy(array).to(bench.device) for array in arrays]

    training, (test_summary, test_tokens, test_labels) = in_memory("train"), in_memory("test")
    images, reports, plain_accuracies = len(training[0]), [], []

    def command() -> float:
        flags = [
            "-o",
            bench.work / "run",
            "--seed",
            len(reports),
            "--device",
            bench.device,
            "--force",
            "--json",
        ]
        words = [sys.executable, "-m", "mpcache", "probe", *map(str, [bench.cache, *flags])]
        return bench.seconds(
            lambda: reports.append(json.loads(subprocess.run(words, capture_output=True, check=True).stdout))
        )

    def plain() -> float:
        torch.manual_seed(len(plain_accuracies))
        steps = PLAIN_EPOCHS * math.ceil(images / PLAIN_BATCH)
        trainer = PlainTrainer(cache.layout.shape.token_width, len(dataset.classes), steps, bench.device)

        def fit() -> None:
            for _ in range(PLAIN_EPOCHS):
                for batch in torch.randperm(images, device=bench.device).split(PLAIN_BATCH):
                    trainer.step(*(values[batch] for values in training))

        seconds = bench.seconds(fit)
        with torch.no_grad():
            logits = torch.cat(list(map(trainer.head, test_summary.split(16), test_tokens.split(16))))
        plain_accuracies.append(100 * (logits.argmax(1) == test_labels).float().mean().item())
        return seconds

    wall, baseline = bench.in_turns(command, plain)
    row(
        "Default `probe`, training and search",
        "s",
        [report["seconds"]["train"] for report in reports],
        baseline,
    )
    row("The whole command, with start-up and test split", "s", wall)
    row("Its test top-1", "%", [100 * report["metrics"]["test"]["top1"] for report in reports])
    row("The baseline's test top-1", "%", plain_accuracies)


def training_rate(bench: Bench, split: CachedSplit, epochs: int = 1) -> float:
    """Images a second with the default settings."""
    regimen = replace(Overrides().regimen_for(len(split), synthetic.SHAPE.tokens, 1), epochs=epochs)
    head = HEADS["mp"](synthetic.SHAPE, synthetic.CLASSES)
    precision = training_precision("auto", bench.device, is_live=False)
    seconds = bench.seconds(lambda: _train(head, split, regimen, precision))
    return epochs * len(split) / seconds


def cached_epoch(bench: Bench) -> None:
    on_gpu = bench.device.type == "cuda"
    path = synthetic.noise_cache(bench)
    split = synthetic.whole_split(bench, path)
    backbone = timm.create_model("vit_base_patch16_224", num_classes=0).requires_grad_(False).to(bench.device)
    trainer = PlainTrainer(768, synthetic.CLASSES, 10_000, bench.device)
    pixels = torch.randn(PLAIN_BATCH, 3, 224, 224, device=bench.device)
    labels = torch.randint(synthetic.CLASSES, (PLAIN_BATCH,), device=bench.device)

    def live(steps: int = 20 if on_gpu else 1, batch: int = PLAIN_BATCH) -> float:
        def run() -> None:
            for _ in range(steps):
                output = backbone.forward_features(pixels[:batch])
                trainer.step(output[:, 0], output[:, 1:], labels[:batch])

        return steps * batch / bench.seconds(run)

    live(1, PLAIN_BATCH if on_gpu else 4), training_rate(bench, split)
    figures = bench.in_turns(lambda: training_rate(bench, split, 20 if on_gpu else 1), live)
    row("A cached MP epoch against a live one, ViT-B/16", "images/s", *figures)
    if on_gpu:
        options = {"epochs": 100, "device": str(bench.device), "force": True}
        [seconds] = bench.in_turns(
            lambda: mpcache.probe(path, bench.work / "long", **options)["seconds"]["train"]
        )
        row("100 epochs of 6,000 images, ViT-B/16", "s", seconds)


def profile_step(bench: Bench) -> None:
    cache = Cache(bench.cache)
    dataset = cache.catalog.dataset
    items = [item for item in dataset.items if item.split == "train"]
    split = CachedSplit(cache, items, bench.device, Ranks(), with_tokens=True)
    regimen = Overrides(epochs=2).regimen_for(len(items), cache.layout.shape.tokens, 1)
    head = HEADS["mp"](cache.layout.shape, len(dataset.classes))
    steps = regimen.epochs * math.ceil(len(items) / regimen.batch_size)

    def run() -> None:
        _train(head, split, regimen, "fp32")

    run()
    row(
        f"One float32 step of {regimen.batch_size} images",
        "ms",
        *bench.in_turns(lambda: 1000 * bench.seconds(run) / steps),
    )
    with torch.profiler.profile() as profile:
        run()
    clock = "self_device_time_total" if bench.device.type == "cuda" else "self_cpu_time_total"
    for event in sorted(profile.key_averages(), key=lambda event: -getattr(event, clock))[:12]:
        print(f"| Of which `{event.key[:60]}` | ms | {getattr(event, clock) / steps / 1000:.2f} | | |")


def _train(head: Head, split: CachedSplit, regimen: Regimen, precision: str) -> None:
    objective = Classification(split.targets, int(split.targets.max()) + 1, balanced=False)
    loop = Loop(source=split, objective=objective, regimen=regimen, seed=0, precision=precision)
    loop.train([Trainee(head.to(split.device), head.learning_rate, *regimen.weight_decay)])
