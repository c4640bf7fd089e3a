"""Searching a cache for wrong labels and near-duplicates, and writing what a person needs to mend them."""

import json
import shlex
from pathlib import Path

import torch

from mpcache.analysis.suspects import Doubt, Duplicate, doubts_about, near_duplicates
from mpcache.cache.reader import Cache
from mpcache.config.inputs import DECIMAL_MARKS
from mpcache.data.checks import dataset_warnings
from mpcache.data.dataset import Dataset, Item
from mpcache.errors import MpcacheError
from mpcache.report.cells import as_csv, inert_path, is_formula
from mpcache.report.documents import versioned_json
from mpcache.report.templates import TEMPLATES, thumbnail
from mpcache.runs.run import PAGE
from mpcache.runtime import files
from mpcache.runtime.display import label_text
from mpcache.runtime.host import keep_freed_memory
from mpcache.runtime.outputs import FolderKind, claim
from mpcache.runtime.progress import warn
from mpcache.specs import Json, Preprocessing

INVISIBLE = "\u200b"  # in front of a formula, it keeps a spreadsheet from running it; mpcache drops it
MOST_SUSPECTS = 120
MOST_PAIRS = 48
TABLE = "labels.csv"
RECORD = "audit.json"
AUDIT = FolderKind("an audit", record=RECORD, keys=("suspects", "table_sha256"), names=(RECORD, PAGE))


def label_table(
    dataset: Dataset, order: list[int], doubts: list[Doubt], duplicates: list[Duplicate], decimal_comma: bool
) -> bytes:
    items = dataset.items
    original_of = {pair.image: pair.original for pair in reversed(duplicates)}
    has_groups = any(item.group for item in items)
    names = ["label"] if dataset.task.has_classes else dataset.quantities
    others = ["suggested"] if dataset.task.has_classes else [f"suggested_{name}" for name in names]

    def cells(label: str | None) -> list[object]:
        if label is None:
            return [None] * len(names)
        if dataset.task.has_classes:
            return [_inert(label)]
        return [
            _inert(str(number).replace(".", ",")) if decimal_comma else number for number in json.loads(label)
        ]

    def row(index: int) -> Json:
        item = items[index]
        doubt = doubts[index]
        given = dict(zip(map(_inert, names), cells(item.label), strict=True))
        whole = {
            "path": inert_path(item.path),
            **given,
            **dict(zip(others, cells(doubt.suggested), strict=True)),
            "suspicion": round(doubt.score, 6),
            "split": item.split,
            **({"group": _inert(item.group)} if has_groups else {}),
            "duplicate_of": inert_path(items[original_of[index]].path) if index in original_of else None,
        }
        return whole | given  # a target keeps its column, even if one of ours has its name

    # The byte order mark tells Excel that this is UTF-8. Without it, Excel garbles names when it saves them.
    return "\ufeff".encode() + as_csv(list(map(row, order)))


def _inert(text: str) -> str:
    return INVISIBLE + text if is_formula(text) else text


def audit_page(results: Json, dataset: Dataset, preprocessing: Preprocessing) -> bytes:
    """The page on which a person reviews suspect labels and near-duplicates."""
    items = {item.path: item for item in dataset.items}
    html = TEMPLATES.get_template("audit.html").render(
        **results,
        shown_suspects=results["suspects"][:MOST_SUSPECTS],
        shown_pairs=results["duplicates"][:MOST_PAIRS],
        command_line=results["command"] and shlex.join(["mpcache", *results["command"]]),
        picture=lambda path: thumbnail(dataset, items[path], preprocessing),
        label_text=label_text,
    )
    return html.encode()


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
        doubts = doubts_about(dataset, summaries)
        duplicates = near_duplicates(items, summaries)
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
