"""A series of runs as means and spreads over its seeds."""

import numpy as np

from mpcache.data.sources import Source
from mpcache.papers.datasets import VTAB_GROUPS, vtab_groups
from mpcache.report.cells import as_csv, by_split, model_name, series_cells
from mpcache.report.documents import versioned_json
from mpcache.report.rows import reduced
from mpcache.report.templates import TEMPLATES
from mpcache.runs.run import PAGE, RESULTS_CSV, SERIES, Run
from mpcache.runtime.paths import without_absolute_paths
from mpcache.specs import Json

OF_THE_RECORD = ("seed", "mode", "trainable_parameters", "metrics", "choices", "warnings", "seconds")


def task_groups(sources: dict[str | None, Source]) -> dict[str, str | None]:
    """The group of each of VTAB-1k's tasks."""
    return vtab_groups([task for task, source in sources.items() if task and not source.is_text])


def make_row(dataset: str | None, group: str | None, shots: int | None, runs: list[Run]) -> Json:
    trials: list[Json] = [
        {"run": str(run.path)} | {name: getattr(run.record, name) for name in OF_THE_RECORD} for run in runs
    ]
    metrics = [trial["metrics"] for trial in trials]
    return {
        "dataset": dataset,
        "group": group,
        "shots": shots,
        "metrics": reduced(metrics, np.mean),
        "spread": reduced(metrics, lambda values: np.std(values, ddof=1)) if len(trials) > 1 else None,
        "seeds": trials,
    }


def summarise(rows: list[Json]) -> Json:
    """Summarise a series. `metrics` is the mean over the tasks, or the result with the most shots."""
    trials = [trial for row in rows for trial in row["seeds"]]
    members = {group: [row["metrics"] for row in rows if row["group"] == group] for group in VTAB_GROUPS}
    warnings = [
        f"{row['dataset']}: {warning}" if row["dataset"] else warning
        for row in rows
        for trial in row["seeds"]
        for warning in trial["warnings"]
    ]
    return {
        "mode": trials[-1]["mode"],
        "trainable_parameters": trials[-1]["trainable_parameters"],
        "metrics": reduced([row["metrics"] for row in rows if row["shots"] == rows[-1]["shots"]], np.mean),
        "results": rows,
        "groups": {
            group: {"metrics": reduced(found, np.mean), "tasks": len(found), "of": len(VTAB_GROUPS[group])}
            for group, found in members.items()
            if found
        },
        "warnings": list(dict.fromkeys(warnings)),
        "seconds": {"train": sum(trial["seconds"]["train"] for trial in trials)},
    }


def documents(results: Json) -> dict[str, bytes]:
    flat = [
        {name: row[name] for name in ("dataset", "group", "shots")}
        | {name: trial[name] for name in ("seed", "run")}
        | by_split(trial["metrics"])
        for row in results["results"]
        for trial in row["seeds"]
    ]
    return {
        PAGE: _page(results),
        RESULTS_CSV: as_csv(without_absolute_paths(flat)),
        SERIES: versioned_json(results),
    }


def _page(results: Json) -> bytes:
    from mpcache.report import charts  # matplotlib is slow to import

    rows = results["results"]
    has_curve = len(rows) > 1 and rows[0]["shots"] != rows[-1]["shots"] and results["metrics"]
    html = TEMPLATES.get_template("series.html").render(
        name=model_name(results),
        warnings=results["warnings"],
        table=series_cells(results),
        curve=charts.against_shots(rows) if has_curve else None,
    )
    return html.encode()
