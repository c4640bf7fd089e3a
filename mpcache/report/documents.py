"""The report that `probe`, `compare` and `fit` write. Its page has no script and fetches nothing."""

import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from mpcache.metrics.abstention import confidence_thresholds
from mpcache.metrics.scores import Scored
from mpcache.report.cells import as_csv, model_name, results_csv, table_cells
from mpcache.report.rows import ResultRow
from mpcache.report.templates import TEMPLATES, thumbnail
from mpcache.runs.run import CLASSES_CSV, PAGE, RESULTS_CSV, RESULTS_JSON
from mpcache.runtime.display import HEADLINES
from mpcache.runtime.paths import without_absolute_paths
from mpcache.specs import Json

MOST_MISTAKES = 24
MOST_PAIRS = 10
OPEN_CLASSES = 12  # the others are folded away
MOST_CLASSES = 2000
MOST_SCATTERS = 4
FORMAT_VERSION = 1  # of results.json and series.json
REFERENCE = "linear"  # every row is measured against this head, on the last block of the same cache


def by_class(scored: Scored, names: list[str]) -> list[Json]:
    """Return each class's or target's metrics, worst first. Precision or recall over no images is None."""
    if by_target := scored.task.metrics_by_target(names, scored.outcomes, scored.targets):
        rows: list[Json] = [{"target": name, **metrics} for name, metrics in by_target.items()]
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
        for (truth, answer), count in pairs.most_common(MOST_PAIRS)
    ]


def worst_mistakes(row: ResultRow, split: str, names: list[str]) -> Iterator[Json]:
    """The most confident mistakes or, for regression, the largest."""
    scored = row.run.splits[split]
    items = row.dataset.split(split)
    sizes = scored.task.mistake_sizes(scored.outcomes, scored.targets)
    worst = np.argsort(-sizes, stable=True)[:MOST_MISTAKES]
    for position in worst[sizes[worst] > 0].tolist():
        item = items[position]
        truth, answer = scored.task.describe_mistake(position, names, scored.outcomes, scored.targets)
        excerpt = image = None
        if row.run.record.shows_samples:
            excerpt = row.dataset.excerpt(item)
            image = None if excerpt else thumbnail(row.dataset, item, row.run.backbone.preprocessing)
        yield {"truth": truth, "answer": answer, "path": item.path, "excerpt": excerpt, "image": image}


def page(results: Json, rows: Sequence[ResultRow], chosen: ResultRow) -> bytes:
    from mpcache.report import charts  # matplotlib is slow to import, and only one rank needs it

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
    from mpcache.report import charts

    run = chosen.run
    names = chosen.class_names or run.classes
    scored = run.splits[split]
    classes = by_class(scored, names)
    has_classes = scored.task.has_classes
    answers = {name: outcomes.answers for name, outcomes in run.splits.items() if has_classes}
    targets = [] if has_classes else names[:MOST_SCATTERS]
    return {
        "metrics": run.record.metrics,
        "linear_share": run.record.choices.get("linear_share"),
        "temperature": run.temperature,
        "reliability": charts.reliability(scored) if has_classes else None,
        "abstention": charts.accuracy_against_coverage(run.splits) if has_classes else None,
        "thresholds": confidence_thresholds(answers),
        "scatters": {name: charts.predicted_against_true(scored, i) for i, name in enumerate(targets)},
        "worst_classes": classes[:OPEN_CLASSES],
        "other_classes": classes[OPEN_CLASSES:MOST_CLASSES],
        "unlisted_classes": len(classes[MOST_CLASSES:]),
        "shows_images": run.record.shows_samples,
        "pairs": confused_pairs(scored, names),
        "mistakes": list(worst_mistakes(chosen, split, names)),
    }


def report_on(
    rows: Sequence[ResultRow],
    best: ResultRow,
    warnings: list[str],
    references: dict[str, ResultRow] | None = None,
    **entries: object,
) -> tuple[Json, dict[str, bytes]]:
    """Return the results, with any further `entries`, and the report's files. `references` are by cache."""
    table = [row.as_json((references or {}).get(row.cache), best) for row in rows]
    results = {
        "task": best.dataset.task.name,
        "split": best.split,
        "results": table,
        "best": table[rows.index(best)],
        "warnings": warnings,
        **entries,
    }
    contents = {
        PAGE: page(results, rows, best),
        RESULTS_JSON: versioned_json(results),
        RESULTS_CSV: results_csv(without_absolute_paths(results)),
    }
    if best.split:
        classes = by_class(best.run.splits[best.split], best.class_names or best.run.classes)
        contents[CLASSES_CSV] = as_csv(classes)
    return results, contents


def versioned_json(results: Json) -> bytes:
    record = {"format_version": FORMAT_VERSION, **without_absolute_paths(results)}
    return json.dumps(record, indent=2).encode() + b"\n"
