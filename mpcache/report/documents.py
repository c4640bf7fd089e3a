"""The files that `probe` and `compare` write for people."""

import json
from collections.abc import Sequence
from pathlib import Path

from mpcache.report.diagnosis import by_class
from mpcache.report.rows import ResultRow
from mpcache.report.spreadsheets import as_csv, results_csv
from mpcache.specs import Json, require_readable_version

FORMAT_VERSION = 1  # of results.json and series.json
PAGE, RESULTS_JSON, RESULTS_CSV, CLASSES_CSV = "report.html", "results.json", "results.csv", "classes.csv"
NAMES = (PAGE, RESULTS_JSON, RESULTS_CSV, CLASSES_CSV)


def results_of(rows: list[Json], best: Json, chosen: ResultRow, warnings: list[str]) -> Json:
    return {
        "task": chosen.dataset.task.name,
        "split": chosen.split,
        "results": rows,
        "best": best,
        "warnings": warnings,
    }


def documents(results: Json, rows: Sequence[ResultRow], chosen: ResultRow) -> dict[str, bytes]:
    """Return the report's files as name → content. The details describe the `chosen` model."""
    from mpcache.report.page import page  # matplotlib is slow to import, and only one rank needs it

    written = {
        PAGE: page(results, rows, chosen),
        RESULTS_JSON: versioned_json(results),
        RESULTS_CSV: results_csv(results),
    }
    if chosen.split:
        written[CLASSES_CSV] = as_csv(
            by_class(chosen.best_trial.splits[chosen.split], chosen.best_trial.run.classes)
        )
    return written


def versioned_json(results: Json) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **results}, indent=2).encode() + b"\n"


def require_known_format(path: Path, record: Json) -> None:
    """Refuse a newer format. A file without a version is version 1, from the first release."""
    require_readable_version(path, record.get("format_version", 1), FORMAT_VERSION)


def is_page(path: Path) -> bool:
    """Whether a file is one of our HTML pages, which all end with the same footer."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200))
        return b"<footer>Written by mpcache " in file.read()
