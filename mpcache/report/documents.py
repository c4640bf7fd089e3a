"""The files that `probe`, `compare` and `fit` write for people."""

import json
from collections.abc import Sequence
from pathlib import Path

from mpcache.paths import without_absolute_paths
from mpcache.report.diagnosis import by_class
from mpcache.report.rows import ResultRow
from mpcache.report.spreadsheets import as_csv, results_csv
from mpcache.runs.run import CLASSES_CSV, PAGE, RESULTS_CSV, RESULTS_JSON
from mpcache.specs import Json, require_readable_version

FORMAT_VERSION = 1  # of results.json and series.json
REFERENCE = "linear"  # every row is measured against this head, on the last block of the same cache


def report_on(
    rows: Sequence[ResultRow],
    best: ResultRow,
    warnings: list[str],
    references: dict[str, ResultRow] | None = None,
    entries: Json | None = None,
) -> tuple[Json, dict[str, bytes]]:
    """Return the results, with any further `entries`, and the report's files. `references` are by cache."""
    from mpcache.report.page import page  # matplotlib is slow to import, and only one rank needs it

    table = [row.as_json((references or {}).get(row.cache), best) for row in rows]
    results = {
        "task": best.dataset.task.name,
        "split": best.split,
        "results": table,
        "best": table[rows.index(best)],
        "warnings": warnings,
        **(entries or {}),
    }
    contents = {
        PAGE: page(results, rows, best),
        RESULTS_JSON: versioned_json(results),
        RESULTS_CSV: results_csv(without_absolute_paths(results)),
    }
    if best.split:
        contents[CLASSES_CSV] = as_csv(
            by_class(best.run.splits[best.split], best.class_names or best.run.classes)
        )
    return results, contents


def versioned_json(results: Json) -> bytes:
    return (
        json.dumps({"format_version": FORMAT_VERSION, **without_absolute_paths(results)}, indent=2).encode()
        + b"\n"
    )


def require_known_format(path: Path, record: Json) -> None:
    """Refuse a newer format. A file without a version is version 1, from the first release."""
    require_readable_version(path, record.get("format_version", 1), FORMAT_VERSION)
