"""The catalog that a cache should have for a dataset: which rows stay, and which are appended."""

from dataclasses import replace

import numpy as np

from mpcache.cache.catalog import Catalog, RowKey, Views
from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.loader import Loader, Request
from mpcache.data.splits import assign_splits

SAMPLES = 8


def plan(blank: Catalog, dataset: Dataset, earlier: Catalog | None) -> Catalog:
    """`blank` carries the settings. Existing rows keep their places, whether or not they are still used."""
    remembered = earlier.dataset.items if earlier and earlier.carving == blank.carving else []
    items = assign_splits(dataset.items, blank.carving, remembered)
    row_keys = dict.fromkeys(earlier.row_keys if earlier else [])
    row_keys.update(dict.fromkeys(_needed_keys(items, blank.views)))
    planned = Dataset(dataset.root, items, sorted(dataset.skipped))
    return replace(blank, dataset=planned, row_keys=list(row_keys), samples=_samples(blank, planned))


def without_images(catalog: Catalog, reasons: dict[bytes, str]) -> Catalog:
    """Drop the images, by content hash, that turned out unreadable. Their rows stay unwritten."""
    old = catalog.dataset
    skipped = [Skipped(item.path, reasons[item.content]) for item in old.items if item.content in reasons]
    items = [item for item in old.items if item.content not in reasons]
    dataset = Dataset(old.root, items, sorted(old.skipped + skipped))
    return replace(catalog, dataset=dataset, samples=_samples(catalog, dataset))


def _needed_keys(items: list[Item], views: Views) -> list[RowKey]:
    """Plain images first, in the dataset's order; then one view of all, and the next."""
    return [
        (item.content, view) for view in range(views.count + 1) for item in items if view in views.of(item)
    ]


def _samples(catalog: Catalog, dataset: Dataset) -> np.ndarray:
    """The images with the lowest hashes: a choice across classes that renaming does not change."""
    ranked = sorted({item.content: item.path for item in dataset.items}.items())[: 4 * SAMPLES]
    loader = Loader(dataset.root, catalog.layout.backbone.preprocessing)
    pixels = loader.load([]).pixels
    for content, path in ranked:
        if len(pixels) < SAMPLES:
            pixels = np.concatenate([pixels, loader.load([Request(path, content)]).pixels])
    return pixels
