"""Getting rows out of a cache: warm, and from the disk."""

import os
from pathlib import Path

import numpy as np

from benchmarks import synthetic
from benchmarks.harness import FORMATS, Bench
from benchmarks.training import training_rate
from mpcache.cache.reader import Cache
from mpcache.training.cached_split import CachedSplit

ALLOWED_FRACTION = 0.22  # of the cache: 0.4 of 1.8 GB


def warm_batches(bench: Bench) -> None:
    for name, suffix in FORMATS.items():
        bench.row(f"Shuffled batches from a warm {name} cache", "images/s", *_warm_lrs(bench, suffix))


def _warm_lrs(bench: Bench, suffix: str) -> list[list[float]]:
    cache = Cache(synthetic.noise_cache(bench, suffix))
    in_ram = cache.gather("tokens", np.arange(bench.sizes.noise_images))
    order = np.concatenate(
        [np.random.default_rng(seed).permutation(bench.sizes.noise_images) for seed in range(4)]
    )
    batches = order[: len(order) // 64 * 64].reshape(-1, 64)
    return bench.in_turns(
        lambda: batches.size / bench.seconds(lambda: [cache.gather("tokens", rows).size for rows in batches]),
        lambda: batches.size / bench.seconds(lambda: [in_ram[rows].size for rows in batches]),
    )


def larger_than_memory(bench: Bench) -> None:
    path = synthetic.noise_cache(bench)
    chunks = sorted((path / "tokens").glob("c.*")) if path.is_dir() else [path]
    allowed = int(ALLOWED_FRACTION * bench.sizes.noise_images * Cache(path).layout.row_bytes)

    def streamed() -> float:
        split = synthetic.whole_split(bench, path, allowed)
        assert split.is_streamed
        _read_once(split)
        _evict(chunks)
        return training_rate(bench, split)

    def sequential() -> float:
        _evict(chunks)
        buffer = bytearray(2**22)

        def read() -> None:
            for chunk in chunks:
                with chunk.open("rb", buffering=0) as file:
                    while file.readinto(buffer):
                        pass

        return bench.sizes.noise_images / bench.seconds(read)

    def in_memory() -> float:
        split = synthetic.whole_split(bench, path)
        _read_once(split)
        return training_rate(bench, split)

    ours, disk, memory = bench.in_turns(streamed, sequential, in_memory)
    bench.row("An epoch streamed from a cold disk", "images/s", ours, list(map(min, disk, memory)))
    bench.row("Its bounds: a cold sequential read", "images/s", disk)
    bench.row("And the epoch in memory", "images/s", memory)


def _read_once(split: CachedSplit) -> None:
    """As the first epoch would, which also checks every row's checksum."""
    for _ in split.shuffled(32, 2, np.random.default_rng(0)):
        pass


def _evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
