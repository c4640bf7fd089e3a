"""The files that `probe` and `compare` write for people."""

import json
from collections.abc import Sequence

from mpcache.report.diagnosis import by_class
from mpcache.report.spreadsheets import as_csv, results_csv
from mpcache.report.standings import Contender
from mpcache.specs import Json

PAGE, RESULTS_JSON, RESULTS_CSV, CLASSES_CSV = "report.html", "results.json", "results.csv", "classes.csv"
NAMES = (PAGE, RESULTS_JSON, RESULTS_CSV, CLASSES_CSV)


def results_of(rows: list[Json], best: Json, chosen: Contender, warnings: list[str]) -> Json:
    return {
        "task": chosen.dataset.task,
        "split": chosen.split,
        "results": rows,
        "best": best,
        "warnings": warnings,
    }


def documents(
    results: Json, contenders: Sequence[Contender], chosen: Contender, pruning: Json | None = None
) -> dict[str, bytes]:
    """File name → content. The details are those of the `chosen` model."""
    from mpcache.report.page import page  # matplotlib is slow to import, and only one rank needs it

    written = {
        PAGE: page(results, contenders, chosen, pruning),
        RESULTS_JSON: json.dumps(results, indent=2).encode() + b"\n",
        RESULTS_CSV: results_csv(results),
    }
    if chosen.split:
        written[CLASSES_CSV] = as_csv(
            by_class(chosen.shipped.result.splits[chosen.split], chosen.dataset.classes)
        )
    return written
