"""Made-up photos, copies, and caches filled with noise, for timings that do not depend on the values."""

import csv
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import SUFFIX, Bench
from mpcache.cache.reader import Cache, store_at
from mpcache.cache.rows import RowFiles
from mpcache.data.dataset import Dataset, Item
from mpcache.data.listing import find_images
from mpcache.runtime.ranks import Ranks
from mpcache.specs import FeatureShape
from mpcache.training.cached_split import CachedSplit

CLASSES = 100
PHOTO_CLASSES = 5
PHOTO_SIZE = (320, 256)


def made_up_photos(root: Path, count: int) -> Path:
    """Split folders of blotchy JPEGs. Each class has its own tint, which even random weights can tell."""
    random = np.random.default_rng(0)
    tints = random.uniform(40, 215, (PHOTO_CLASSES, 3))
    for number in range(0 if root.exists() else count):
        label = number % PHOTO_CLASSES
        split = {0: "val", 1: "test"}.get(number // PHOTO_CLASSES % 5, "train")
        blotches = (tints[label] + random.normal(0, 25, (16, 20, 3))).clip(0, 255).astype(np.uint8)
        (folder := root / split / f"class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(blotches).resize(PHOTO_SIZE).save(folder / f"{number}.jpg")
    return root


def distinct_copies(bench: Bench, count: int) -> tuple[Path, list[Path]]:
    """Return a label table and its images. Trailing bytes make each a new image, and change no pixel."""
    (folder := bench.work / "copies").mkdir(exist_ok=True)
    paths = []
    for number, name in enumerate(islice(cycle(find_images(bench.data)), count)):
        paths.append(folder / f"{number}{Path(name).suffix}")
        paths[-1].write_bytes((bench.data / name).read_bytes() + number.to_bytes(4))
    with (table := folder / f"first-{count}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((path.name, n % 2) for n, path in enumerate(paths))])
    return table, paths


def noise_cache(bench: Bench, suffix: str = SUFFIX) -> Path:
    path = bench.work / f"noise{suffix}"
    if not path.exists():
        images = bench.sizes.noise_images
        items = [
            Item(str(n), str(n * CLASSES // images), "train", content=n.to_bytes(16)) for n in range(images)
        ]
        write_made_up(path, Cache(bench.cache), Dataset(bench.work, items), bench.sizes.noise_shape)
    return path


def write_made_up(path: Path, template: Cache, dataset: Dataset, shape: FeatureShape) -> None:
    """Write a cache whose tokens are noise, and whose summaries scatter around a centre for each class."""
    catalog = replace(
        template.catalog,
        layout=replace(template.layout, shape=shape),
        dataset=dataset,
        row_keys=[(item.content, 0) for item in dataset.items],
    )
    store_at(path).write_catalog(catalog, template.embedded_weights())
    row_files = RowFiles(store_at(path), catalog)
    random = np.random.default_rng(0)
    noise = {
        name: random.standard_normal((row_files.chunk_rows, *array.shape), np.float32).astype(array.dtype)
        for name, array in catalog.layout.features.items()
    }
    classes = np.unique([item.label for item in dataset.items], return_inverse=True)[1]
    centres = random.standard_normal((classes.max() + 1, shape.summary_width), np.float32)
    batches = []
    for start, stop in row_files.spans():
        features = {name: rows[: stop - start] for name, rows in noise.items()}
        features["summary"] = centres[classes[start:stop]] + random.standard_normal(
            features["summary"].shape, np.float32
        )
        batches.append((np.arange(start, stop), features))
    row_files.commit(batches)


def whole_split(bench: Bench, path: Path, max_bytes: int | None = None) -> CachedSplit:
    cache = Cache(path)
    items = cache.catalog.dataset.items
    return CachedSplit(cache, items, bench.device, Ranks(), with_tokens=True, max_bytes=max_bytes)
