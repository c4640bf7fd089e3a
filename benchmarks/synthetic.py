"""Caches of ViT-B/16's shape filled with noise, for timings that do not depend on the values."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench
from mpcache.cache.formats import store_at
from mpcache.cache.reader import Cache
from mpcache.cache.row_files import RowFiles
from mpcache.data.dataset import Dataset, Item
from mpcache.ranks import Ranks
from mpcache.specs import FeatureShape
from mpcache.training.cached_split import CachedSplit

SHAPE = FeatureShape(summary_width=768, tokens=196, token_width=768)
IMAGES, CLASSES = 6000, 100


def noise_cache(bench: Bench, suffix: str = ".zarr") -> Path:
    path = bench.work / f"noise{suffix}"
    if path.exists():
        return path
    template = Cache(bench.cache).catalog
    items = [Item(str(n), str(n * CLASSES // IMAGES), "train", content=n.to_bytes(16)) for n in range(IMAGES)]
    catalog = replace(
        template,
        layout=replace(template.layout, shape=SHAPE),
        dataset=Dataset(bench.work, items),
        row_keys=[(item.content, 0) for item in items],
    )
    store_at(path).write_catalog(catalog, None)
    row_files, random = RowFiles(store_at(path), catalog), np.random.default_rng(0)
    noise = {
        name: random.standard_normal((row_files.chunk_rows, *array.shape), np.float32).astype(array.dtype)
        for name, array in catalog.layout.features.items()
    }
    for start, stop in row_files.spans():
        row_files.commit(
            [(np.arange(start, stop), {name: rows[: stop - start] for name, rows in noise.items()})]
        )
    return path


def whole_split(bench: Bench, path: Path, max_bytes: int | None = None) -> CachedSplit:
    cache = Cache(path)
    items = cache.catalog.dataset.items
    return CachedSplit(cache, items, bench.device, Ranks(), with_tokens=True, max_bytes=max_bytes)
