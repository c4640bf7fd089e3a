"""python -m benchmarks.labelling CACHE...: the picks of `suggest` against random ones, and its cost.

The labels of each cache's training split are hidden, and given back for the images that were picked.
Both sides train the default head, and are refitted on all their labels.
"""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import mpcache_command
from benchmarks.scaling import watch
from benchmarks.synthetic import write_made_up
from mpcache.analysis.picking import pick_images
from mpcache.cache.reader import Cache
from mpcache.config.training import CACHED, TrainConfig
from mpcache.data.dataset import Dataset, Item
from mpcache.data.splits import HoldOut
from mpcache.metrics.lookalikes import regrouped
from mpcache.runtime.devices import Hardware
from mpcache.runtime.progress import silenced
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

SEEDS = range(3)
BATCH = 100
ROUNDS = 2
LARGE_POOL = 100_000


def gains(path: Path, on: str) -> np.ndarray:
    """Top-1 as [rounds, 2], of random and of suggested picks."""
    cache = Cache(path)
    data = TrainingData.of_cache(path)
    truth = {item.path: item.label for item in data.dataset.split("train")}
    pool = [Item(item.path, "", "", content=item.content) for item in data.dataset.split("train")]
    judged = [item._replace(split="test") for item in data.dataset.split(on)]

    def summaries_of(items: list[Item]) -> torch.Tensor:
        return torch.from_numpy(cache.summaries(items))

    def top1(items: list[Item], seed: int) -> float:
        dataset = regrouped(Dataset(path, items), HoldOut(), summaries_of)
        dataset.items += judged
        config = TrainConfig(mode=CACHED, seed=seed, refit=True)
        run = Trainer(config, data.with_dataset(dataset), Hardware(torch.device("cpu"))).train()
        return 100 * run.record.metrics["test"]["top1"]

    results = np.zeros((ROUNDS, 2))
    for seed in SEEDS:
        at_random = [
            item._replace(label=truth[item.path]) for item in random.Random(seed).sample(pool, ROUNDS * BATCH)
        ]
        picked: dict[str, Item] = {}
        for batch in range(1, ROUNDS + 1):
            dataset = Dataset(path, []).with_everything([picked.get(item.path, item) for item in pool])
            for item, _, is_random, _ in pick_images(dataset, summaries_of, BATCH, seed):
                picked[item.path] = item._replace(
                    label=truth[item.path], batch=batch, is_chosen=not is_random
                )
            results[batch - 1] += top1(at_random[: batch * BATCH], seed), top1(list(picked.values()), seed)
    return results / len(SEEDS)


def print_cost(template: Cache, scratch: Path) -> None:
    """The whole command, on made-up summaries of the template's width, of which 200 have a label."""
    generator = random.Random(0)
    labels = [str(number % 10) if number < ROUNDS * BATCH else "" for number in range(LARGE_POOL)]
    items = [
        Item(str(n), label, label and "train", content=generator.randbytes(16))
        for n, label in enumerate(labels)
    ]
    cache = scratch / "pool.zarr"
    write_made_up(cache, template, Dataset(scratch, items), replace(template.layout.shape, tokens=1))
    seconds, megabytes = watch(mpcache_command("suggest", cache, output=scratch / "round"))
    print(f"\nA round on {LARGE_POOL:,} images takes {seconds:.0f} s and {megabytes:,.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="+", type=Path)
    parser.add_argument("--on", choices=("val", "test"), default="test")
    parser.add_argument("--only", choices=("gains", "cost"))
    arguments = parser.parse_args()
    if arguments.only != "cost":
        print(
            "| Dataset | 100 at random | 100 suggested | 200 at random | 200 suggested |\n" + "|---" * 5 + "|"
        )
        rows = []
        for cache in arguments.caches:
            with silenced():
                rows.append(gains(cache, arguments.on).ravel())
            print(f"| {cache.stem} | {' | '.join(f'{cell:.1f}' for cell in rows[-1])} |", flush=True)
        print(f"| Mean | {' | '.join(f'{cell:.1f}' for cell in np.mean(rows, axis=0))} |")
    if arguments.only != "gains":
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            print_cost(Cache(arguments.caches[0]), Path(scratch).resolve())


if __name__ == "__main__":
    main()
