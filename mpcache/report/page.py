"""The report as one HTML file, with no script and nothing to fetch."""

import shlex
from collections.abc import Sequence

from mpcache.data.dataset import Item
from mpcache.evaluation.abstention import thresholds_of
from mpcache.figures import HEADLINES
from mpcache.report import charts
from mpcache.report.cells import model_name, table_cells
from mpcache.report.diagnosis import by_class, confused_pairs, worst_mistakes
from mpcache.report.rows import ResultRow
from mpcache.report.templates import TEMPLATES
from mpcache.report.thumbnails import thumbnail
from mpcache.specs import Json

OPEN_CLASSES, MOST_CLASSES = 12, 2000
MOST_SCATTERS = 4


def page(results: Json, rows: Sequence[ResultRow], chosen: ResultRow) -> bytes:
    pruning = chosen.run.record.pruning
    metric, history = HEADLINES[results["task"]], chosen.run.record.history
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
        speed_chart=charts.figure_against_seconds(results) if chosen.split and not is_of_runs else None,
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
    classes, is_regression = by_class(scored, names), not scored.task.has_classes
    return {
        "metrics": run.record.metrics,
        "linear_share": run.record.choices.get("linear_share"),
        "temperature": run.temperature,
        "reliability": None if is_regression else charts.reliability(scored),
        "abstention": None if is_regression else charts.accuracy_against_share(splits),
        "thresholds": thresholds_of({name: one.answers for name, one in splits.items() if not is_regression}),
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
