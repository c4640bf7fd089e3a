"""How true the validation figure is, and what rare classes gain: python -m benchmarks.estimates CACHE...

The caches need class labels and all three splits. They are not changed. With `--on val`, the given validation
split stands for the new subjects in place of the test split, which is how defaults are chosen.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import mpcache
from benchmarks.accuracy import SEEDS
from benchmarks.trust import relabelled
from mpcache.cache.reader import Cache
from mpcache.data.dataset import Dataset, Item
from mpcache.data.splits import HoldOut
from mpcache.metrics.lookalikes import regrouped

MANY_IMAGES = 100_000


def mean_metrics(runs: list[dict[str, Any]], split: str, name: str) -> float:
    return 100 * float(np.mean([run["metrics"][split][name] for run in runs]))


def without_validation(cache: Path, on: str, scratch: Path, **options: Any) -> list[dict[str, Any]]:
    """The default probe for each seed, which also draws the validation split."""
    items = Cache(cache).catalog.dataset.items
    kept = [
        item._replace(split="test") if item.split == on else item
        for item in items
        if item.split in ("train", on)
    ]
    copy = shutil.copytree(cache, scratch / cache.name)
    balance = options.pop("balance", None)
    runs = []
    for seed in SEEDS:
        relabelled(copy, kept, seed=seed, **options)
        runs.append(mpcache.probe(copy, scratch / "run", seed=seed, balance=balance, force=True))
    shutil.rmtree(copy)
    return runs


def print_estimates(caches: list[Path], on: str, scratch: Path) -> None:
    print("| Cache | Gap, as in 0.1 | Gap | Top-1, as in 0.1 | Top-1 |\n|---|---|---|---|---|")
    gaps = []
    for cache in caches:
        before = without_validation(cache, on, scratch, group_column="none", balance=False)
        after = without_validation(cache, on, scratch)
        top1 = [mean_metrics(runs, "test", "top1") for runs in (before, after)]
        gaps.append(
            [
                mean_metrics(runs, "val", "top1") - mean_metrics(runs, "test", "top1")
                for runs in (before, after)
            ]
        )
        print(
            f"| {cache.stem} | {gaps[-1][0]:+.1f} | {gaps[-1][1]:+.1f} | {top1[0]:.1f} | {top1[1]:.1f} |",
            flush=True,
        )
    print("| Worst overestimate | {:+.1f} | {:+.1f} | | |".format(*np.max(gaps, axis=0)))
    print("| Mean absolute gap | {:.1f} | {:.1f} | | |".format(*np.abs(gaps).mean(axis=0)))


def print_rare_classes(caches: list[Path], on: str, scratch: Path) -> None:
    print("| Cache | Top-1, plain | Top-1 | Balanced, plain | Balanced |\n|---|---|---|---|---|")
    for cache in caches:
        both = [
            [mpcache.probe(cache, scratch / "run", seed=seed, balance=balance, force=True) for seed in SEEDS]
            for balance in (False, None)
        ]
        cells = (mean_metrics(runs, on, name) for name in ("top1", "balanced_accuracy") for runs in both)
        print(f"| {cache.stem} | {' | '.join(f'{cell:.1f}' for cell in cells)} |", flush=True)


def print_cost(caches: list[Path], on: str, scratch: Path) -> None:
    """Time the search among many made-up images: the caches' summaries, drawn again and again with noise."""
    random = np.random.default_rng(0)
    opened = list(map(Cache, caches))
    real = np.concatenate([cache.summaries(cache.catalog.dataset.items) for cache in opened])
    labels = [f"{cache.path.stem} {item.label}" for cache in opened for item in cache.catalog.dataset.items]
    rows = random.integers(len(real), size=MANY_IMAGES)
    summaries = torch.from_numpy(real[rows]) + 0.3 * real.std() * torch.randn(MANY_IMAGES, real.shape[1])
    items = [Item(str(n), labels[row], "", content=random.bytes(16)) for n, row in enumerate(rows)]
    started = time.perf_counter()
    regrouped(Dataset(scratch, items), HoldOut(), lambda some: summaries[[int(item.path) for item in some]])
    print(f"Grouping and holding out {MANY_IMAGES:,} images takes {time.perf_counter() - started:.0f} s.")


def main() -> None:
    tables = {"estimates": print_estimates, "rare": print_rare_classes, "cost": print_cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="+", type=Path)
    parser.add_argument("--on", choices=("val", "test"), default="test")
    parser.add_argument("--only", choices=tables)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, print_table in tables.items():
            if arguments.only in (None, name):
                print_table(arguments.caches, arguments.on, Path(scratch))
                print()


if __name__ == "__main__":
    main()
