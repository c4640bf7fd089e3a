"""The table of all labels that `audit` writes, in a form that `extract` reads back unchanged."""

import json

from mpcache.data.dataset import Dataset
from mpcache.evaluation.duplicates import Duplicate
from mpcache.evaluation.label_errors import Doubt
from mpcache.report.spreadsheets import as_csv, inert_path, is_formula
from mpcache.specs import Json

INVISIBLE = "\u200b"  # in front of a formula, it keeps a spreadsheet from running it; mpcache drops it


def label_table(
    dataset: Dataset, order: list[int], doubts: list[Doubt], duplicates: list[Duplicate], decimal_comma: bool
) -> bytes:
    items, original_of = dataset.items, {pair.image: pair.original for pair in reversed(duplicates)}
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
        item, doubt = items[index], doubts[index]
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
