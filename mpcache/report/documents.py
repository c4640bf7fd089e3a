"""The files that `probe`, `compare` and `fit` write for people. The page has no script and
fetches nothing.
"""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpcache.data.dataset import Item
from mpcache.metrics.abstention import confidence_thresholds
from mpcache.metrics.scores import Scored
from mpcache.report import charts
from mpcache.report.cells import as_csv, model_name, results_csv, table_cells
from mpcache.report.rows import ResultRow
from mpcache.report.templates import TEMPLATES, thumbnail
from mpcache.runs.run import CLASSES_CSV, PAGE, RESULTS_CSV, RESULTS_JSON
from mpcache.runtime.display import HEADLINES
from mpcache.runtime.paths import without_absolute_paths
from mpcache.specs import Json, require_readable_version

MISTAKES = 24
PAIRS = 10
OPEN_CLASSES = 12
MOST_CLASSES = 2000
MOST_SCATTERS = 4
FORMAT_VERSION = 1  # of results.json and series.json
REFERENCE = "linear"  # every row is measured against this head, on the last block of the same cache


class Mistake(NamedTuple):
    position: int  # in the split
    truth: str
    answer: str


def by_class(scored: Scored, names: list[str]) -> list[Json]:
    """Return each class's or target's metrics, worst first. Precision or recall over no images is None."""
    if by_target := scored.task.metrics_by_target(names, scored.outcomes, scored.targets):
        rows: list[Json] = [{"target": name, **figures} for name, figures in by_target.items()]
        return sorted(rows, key=lambda row: row["r2"])
    counts = (values.tolist() for values in scored.task.class_counts(scored.outcomes, scored.targets))
    rows = [
        {
            "class": names[index],
            "images": true,
            "precision": hits / predicted if predicted else None,
            "recall": hits / true if true else None,
            "f1": 2 * hits / (true + predicted),
        }
        for index, hits, true, predicted in zip(*counts, strict=True)
    ]
    return sorted(rows, key=lambda row: (row["f1"], -row["images"]))


def confused_pairs(scored: Scored, names: list[str]) -> list[Json]:
    if not scored.task.has_one_label:
        return []
    is_wrong = scored.outcomes["place"] > 0
    sizes = Counter(scored.targets.tolist())
    pairs = Counter(zip(scored.targets[is_wrong], scored.outcomes["predicted"][is_wrong], strict=True))
    return [
        {"truth": names[truth], "answer": names[answer], "images": count, "share": count / sizes[truth]}
        for (truth, answer), count in pairs.most_common(PAIRS)
    ]


def worst_mistakes(scored: Scored, names: list[str]) -> list[Mistake]:
    """Return the most confident mistakes or, for regression, the largest."""
    task = scored.task
    outcomes = scored.outcomes
    targets = scored.targets
    sizes = task.mistake_sizes(outcomes, targets)
    order = np.argsort(-sizes, stable=True)[:MISTAKES].tolist()
    return [Mistake(i, *task.describe_mistake(i, names, outcomes, targets)) for i in order if sizes[i] > 0]


def page(results: Json, rows: Sequence[ResultRow], chosen: ResultRow) -> bytes:
    pruning = chosen.run.record.pruning
    metric = HEADLINES[results["task"]]
    history = chosen.run.record.history
    is_of_runs = "dataset" in results  # they were trained apart, so their seconds and losses do not compare
    has_losses = not is_of_runs and any(row.run.record.history for row in rows)
    has_curve = any(f"val_{metric}" in entry for entry in history)
    html = TEMPLATES.get_template("page.html").render(
        **results,
        metric=metric,
        noun=chosen.dataset.noun,
        name=results["best"]["run"] if is_of_runs else model_name(results["best"]),
        command=shlex.join(["mpcache", "export-onnx", results["best"]["run"]]),
        table=table_cells(results),
        caches={row.cache: None if is_of_runs else row.run.backbone for row in rows},
        sizes=chosen.dataset.split_sizes,
        class_count=len(chosen.run.classes),
        speed_chart=charts.metric_against_seconds(results) if chosen.split and not is_of_runs else None,
        loss_chart=charts.training_losses(rows) if has_losses else None,
        validation_chart=charts.validation_curve(history, metric) if has_curve else None,
        pruning=pruning and pruning | {"chart": charts.pruning_mask(pruning["mask"])},
        detail=_detail(chosen, chosen.split) if chosen.split else None,
    )
    return html.encode()


def _detail(chosen: ResultRow, split: str) -> Json:
    run = chosen.run
    names = chosen.class_names or run.classes
    items = chosen.dataset.split(split)
    splits = run.splits
    scored = splits[split]
    shows_images = run.record.shows_samples
    classes = by_class(scored, names)
    is_regression = not scored.task.has_classes
    return {
        "metrics": run.record.metrics,
        "linear_share": run.record.choices.get("linear_share"),
        "temperature": run.temperature,
        "reliability": None if is_regression else charts.reliability(scored),
        "abstention": None if is_regression else charts.accuracy_against_coverage(splits),
        "thresholds": confidence_thresholds(
            {name: one.answers for name, one in splits.items() if not is_regression}
        ),
        "scatters": {
            name: charts.predicted_against_true(scored, column)
            for column, name in enumerate(names[:MOST_SCATTERS] if is_regression else [])
        },
        "worst_classes": classes[:OPEN_CLASSES],
        "other_classes": classes[OPEN_CLASSES:MOST_CLASSES],
        "unlisted_classes": len(classes[MOST_CLASSES:]),
        "shows_images": shows_images,
        "pairs": confused_pairs(scored, names),
        "mistakes": [
            {"truth": truth, "answer": answer, **_sample(chosen, items[position])}
            for position, truth, answer in worst_mistakes(scored, names)
        ],
    }


def _sample(row: ResultRow, item: Item) -> Json:
    excerpt = image = None
    if row.run.record.shows_samples:
        excerpt = row.dataset.excerpt(item)
        image = None if excerpt else thumbnail(row.dataset, item, row.run.backbone.preprocessing)
    return {"path": item.path, "excerpt": excerpt, "image": image}


def report_on(
    rows: Sequence[ResultRow],
    best: ResultRow,
    warnings: list[str],
    references: dict[str, ResultRow] | None = None,
    entries: Json | None = None,
) -> tuple[Json, dict[str, bytes]]:
    """Return the results, with any further `entries`, and the report's files. `references` are by cache."""
    from mpcache.report.documents import page  # matplotlib is slow to import, and only one rank needs it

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
