"""Test accuracy of the default heads on some caches: python -m benchmarks.accuracy CACHE..."""

import statistics
import sys
import tempfile
from pathlib import Path

import mpcache

SEEDS = (0, 1, 2)


def main(caches: list[str]) -> None:
    print("| Cache | MB | Linear | MP, mean (seeds) | Linear share |\n|---|---|---|---|---|")
    for cache in caches:
        with tempfile.TemporaryDirectory() as scratch:
            linear = mpcache.probe(cache, Path(scratch, "linear"), head="linear")  # it has no randomness
            runs = [mpcache.probe(cache, Path(scratch, str(seed)), seed=seed) for seed in SEEDS]
        top1 = [100 * run["metrics"]["test"]["top1"] for run in runs]
        cells = [
            Path(cache).name,
            f"{mpcache.info(cache)['bytes'] / 1e6:,.0f}",
            f"{100 * linear['metrics']['test']['top1']:.1f}",
            f"{statistics.mean(top1):.1f} ({', '.join(f'{value:.1f}' for value in top1)})",
            f"{statistics.mean(run['choices']['linear_share'] for run in runs):.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
