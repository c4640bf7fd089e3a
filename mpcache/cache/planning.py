"""The catalog that a cache should have for a dataset: which rows stay, and which are appended."""

from dataclasses import replace

from mpcache.cache.catalog import Catalog, RowKey, Views
from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.splits import assign_splits


def plan(blank: Catalog, dataset: Dataset, earlier: Catalog | None) -> Catalog:
    """Build the catalog from the settings in `blank`. Existing rows keep their places, even if unused."""
    remembered = earlier.dataset.items if earlier and earlier.hold_out == blank.hold_out else []
    planned = assign_splits(replace(dataset, skipped=sorted(dataset.skipped)), blank.hold_out, remembered)
    row_keys = dict.fromkeys(earlier.row_keys if earlier else [])
    row_keys.update(dict.fromkeys(_needed_keys(planned.items, blank.views)))
    return replace(blank, dataset=planned, row_keys=list(row_keys))


def without_images(catalog: Catalog, reasons: dict[bytes, str]) -> Catalog:
    """Drop the images, by content hash, that turned out unreadable. Their rows stay unwritten."""
    old = catalog.dataset
    skipped = [Skipped(item.path, reasons[item.content]) for item in old.items if item.content in reasons]
    items = [item for item in old.items if item.content not in reasons]
    dataset = replace(old, items=items, skipped=sorted(old.skipped + skipped))
    return replace(catalog, dataset=dataset)


def _needed_keys(items: list[Item], views: Views) -> list[RowKey]:
    """List the rows in storage order: all plain images in the dataset's order, then view 1, and so on."""
    return [
        (item.content, view) for view in range(views.count + 1) for item in items if view in views.of(item)
    ]
