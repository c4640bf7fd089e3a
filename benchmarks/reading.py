"""Getting rows out of a cache: warm, and from the disk."""

import os
from pathlib import Path

import numpy as np

from benchmarks import synthetic
from benchmarks.harness import Bench, row
from benchmarks.training import training_rate
from mpcache.cache.reader import Cache
from mpcache.training.cached_split import CachedSplit

ALLOWED_BYTES = 400_000_000  # the cache has 1.8 GB


def warm_batches(bench: Bench) -> None:
    for name, suffix in (("Zarr", ".zarr"), ("HDF5", ".h5")):
        row(f"Shuffled batches from a warm {name} cache", "images/s", *_warm_rates(bench, suffix))


def _warm_rates(bench: Bench, suffix: str) -> list[list[float]]:
    cache = Cache(synthetic.noise_cache(bench, suffix))
    in_ram = cache.gather("tokens", np.arange(synthetic.IMAGES))
    order = np.concatenate([np.random.default_rng(seed).permutation(synthetic.IMAGES) for seed in range(4)])
    batches = order.reshape(-1, 64)
    return bench.in_turns(
        lambda: len(order) / bench.seconds(lambda: [cache.gather("tokens", rows).size for rows in batches]),
        lambda: len(order) / bench.seconds(lambda: [in_ram[rows].size for rows in batches]),
    )


def larger_than_memory(bench: Bench) -> None:
    path = synthetic.noise_cache(bench)
    chunks = sorted((path / "tokens").glob("c.*"))

    def streamed() -> float:
        split = synthetic.whole_split(bench, path, ALLOWED_BYTES)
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

        return synthetic.IMAGES / bench.seconds(read)

    def in_memory() -> float:
        split = synthetic.whole_split(bench, path)
        _read_once(split)
        return training_rate(bench, split)

    ours, disk, memory = bench.in_turns(streamed, sequential, in_memory)
    row("An epoch streamed from a cold disk", "images/s", ours, list(map(min, disk, memory)))
    row("Its bounds: a cold sequential read", "images/s", disk)
    row("And the epoch in memory", "images/s", memory)


def _read_once(split: CachedSplit) -> None:
    """As the first epoch would, which also checks every row's checksum."""
    for _ in split.shuffled(32, 2, np.random.default_rng(0)):
        pass


def _evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
