"""Searching a cache for wrong labels and near-duplicates, and writing what a person needs to mend them."""

from pathlib import Path

import torch

from mpcache import files
from mpcache.allocator import keep_freed_memory
from mpcache.cache.reader import Cache
from mpcache.config.choices import DECIMAL_MARKS
from mpcache.data.checks import dataset_warnings
from mpcache.data.dataset import Dataset, Item
from mpcache.errors import MpcacheError
from mpcache.evaluation.duplicates import near_duplicates
from mpcache.evaluation.label_errors import doubts_about
from mpcache.outputs import FolderKind, claim
from mpcache.progress import warn
from mpcache.report.audit import audit_page
from mpcache.report.documents import versioned_json
from mpcache.report.label_table import label_table
from mpcache.runs.run import PAGE
from mpcache.specs import Json

TABLE = "labels.csv"
RECORD = "audit.json"
AUDIT = FolderKind("an audit", record=RECORD, keys=("suspects", "table_sha256"), names=(RECORD, PAGE))


def audit_cache(path: Path, folder: Path, root: Path | None, device: torch.device, force: bool) -> Json:
    if not files.is_cache_path(path):
        raise MpcacheError(f"{path} is not a cache (.zarr, .h5). Make one with `mpcache extract`.")
    cache = Cache(path)
    cache.require_labels()
    dataset = cache.catalog.dataset.located(root)
    if len({item.label for item in dataset.items}) < 2:
        raise MpcacheError(f"All images of {path} have the same label, so none can be told to be wrong.")
    keep_freed_memory()
    command = ["extract", str(folder / TABLE), "-o", str(path)]
    if root:
        command += ["--root", str(root)]
    with claim(folder, AUDIT, force) as output:
        items = dataset.items
        summaries = torch.from_numpy(cache.gather("summary", cache.catalog.rows(items))).to(device)
        doubts, duplicates = doubts_about(dataset, summaries), near_duplicates(items, summaries)
        order = sorted(range(len(items)), key=lambda i: (doubts[i].suggested is None, -doubts[i].score))
        warnings = dataset_warnings(dataset, is_balanced=True)
        warn(warnings)
        results = {
            "cache": str(path),
            "report": str(folder / PAGE),
            "table": str(folder / TABLE),
            "command": None if dataset.memory else command,
            "task": dataset.task.name,
            "images": len(items),
            "suspects": [
                _described(items[i], dataset)
                | {"suggested": dataset.plain_label(suggested), "score": doubts[i].score}
                for i in order
                if (suggested := doubts[i].suggested) is not None
            ],
            "duplicates": [
                {
                    "images": [_described(items[i], dataset) for i in (original, image)],
                    "similarity": similarity,
                    "across_splits": items[image].split != items[original].split,
                }
                for image, original, similarity in duplicates
            ],
            "warnings": warnings,
        }
        # `extract` remembers --decimal-mark, and would read a point as lying between thousands.
        decimal_comma = DECIMAL_MARKS.get(cache.catalog.source.get("options", {}).get("decimal_mark")) == ","
        table = label_table(dataset, order, doubts, duplicates, decimal_comma)
        contents = {
            TABLE: table,
            PAGE: audit_page(results, dataset, cache.layout.backbone.preprocessing),
            RECORD: versioned_json(results),
        }
        output.write(contents)
    return results


def _described(item: Item, dataset: Dataset) -> Json:
    return {"path": item.path, "split": item.split, "label": dataset.plain_label(item.label)}
