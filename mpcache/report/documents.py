"""The report that `probe`, `compare` and `fit` write. Its page has no script and fetches nothing."""

import json
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from mpcache.data.dataset import Item
from mpcache.metrics.abstention import confidence_thresholds
from mpcache.report.cells import as_csv, fit_notes, model_name, results_csv, table_cells
from mpcache.report.classes import by_class, catch, confused_pairs
from mpcache.report.rows import ResultRow
from mpcache.report.templates import TEMPLATES, thumbnail
from mpcache.report.verdict import Verdict, best_facts
from mpcache.runs.run import CLASSES_CSV, PAGE, RESULTS_CSV, RESULTS_JSON, Run
from mpcache.runtime.display import HEADLINES, label_text, shown_metrics
from mpcache.runtime.paths import without_absolute_paths
from mpcache.specs import Json
from mpcache.tasks.task import UNCHANGED

MOST_MISTAKES = 24
MOST_CHANGED_IMAGES = 12  # of each kind
OPEN_CURVES = 2
MOST_CURVES = 100
OPEN_CLASSES = 12  # the others are folded away
MOST_CLASSES = 2000
MOST_SCATTERS = 4
FORMAT_VERSION = 1  # of results.json and series.json
REFERENCE = "linear"  # every row is measured against this head, on the last block of the same cache


def worst_mistakes(row: ResultRow, split: str) -> Iterator[Json]:
    """The most confident mistakes or, for regression, the largest."""
    scored = row.run.splits[split]
    items = row.dataset.split(split)
    sizes = scored.task.mistake_sizes(scored.outcomes, scored.targets)
    worst = np.argsort(-sizes, stable=True)[:MOST_MISTAKES]
    for position in worst[sizes[worst] > 0].tolist():
        truth, answer = row.mistake(split, position)
        yield {"truth": truth, "answer": answer, **_shown(row, items[position])}


def _shown(row: ResultRow, item: Item) -> Json:
    excerpt = image = None
    if row.run.record.shows_samples:
        excerpt = row.dataset.excerpt(item)
        image = None if excerpt else thumbnail(row.dataset, item, row.run.backbone.preprocessing)
    return {"path": item.path, "excerpt": excerpt, "image": image}


def _opening(results: Json, chosen: ResultRow, classes: list[Json]) -> list[str]:
    verdict = Verdict.of(best_facts(results), chosen.dataset.noun)
    if not verdict:
        return [f"No {chosen.dataset.noun} were held out, so nothing is known of how good this model is."]
    versus = None if results.get("cross_validated") else results["best"]["versus_linear"]
    linear = verdict.value("metrics") - versus["difference"] if versus else None
    return [*verdict.sentences(linear), verdict.advice(classes)]


def _changed_images(changed: Json, row: ResultRow) -> dict[str, list[Json]]:
    items = {item.path: item for item in row.dataset.split(changed["split"])}
    lists = {kind: changed[f"{kind}_images"][:MOST_CHANGED_IMAGES] for kind in ("worse", "better")}
    return {kind: [one | _shown(row, items[one["path"]]) for one in images] for kind, images in lists.items()}


def page(results: Json, rows: Sequence[ResultRow], chosen: ResultRow, classes: list[Json]) -> bytes:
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
        headline=best_facts(results)["metrics"],
        opening=_opening(results, chosen, classes),
        changed_images=results.get("changes") and _changed_images(results["changes"], chosen),
        label_text=label_text,
        noun=chosen.dataset.noun,
        name=results["best"]["run"] if is_of_runs else model_name(results["best"]),
        command=shlex.join(["mpcache", "export-onnx", results["best"]["run"]]),
        table=table_cells(results),
        caches={row.cache: None if is_of_runs else row.run.backbone for row in rows},
        sizes=chosen.sizes_in_training or chosen.dataset.split_sizes,
        class_count=len(chosen.run.classes),
        speed_chart=charts.metric_against_seconds(results) if len(rows) > 1 and not is_of_runs else None,
        latency_chart=charts.metric_against_seconds(results, by_latency=True)
        if results.get("max_latency")
        else None,
        notes=list(fit_notes(results)) if "model" in results else [],
        loss_chart=charts.training_losses(rows) if has_losses else None,
        validation_chart=charts.validation_curve(history, metric) if has_curve else None,
        pruning=pruning and pruning | {"chart": charts.pruning_mask(pruning["mask"])},
        detail=_detail(chosen, chosen.split, classes) if chosen.split else None,
    )
    return html.encode()


def _detail(chosen: ResultRow, split: str, classes: list[Json]) -> Json:
    from mpcache.report import charts

    run = chosen.run
    names = chosen.names
    scored = run.splits[split]
    known = set(run.classes)
    present = [line for line in classes if line.get("images") and line["class"] in known]
    rarest = [line["class"] for line in sorted(present, key=lambda line: line["images"])[:MOST_CURVES]]
    catches = [(name, catch(run.splits, split, names.index(name))) for name in rarest]
    has_classes = scored.task.has_classes
    answers = {name: outcomes.answers for name, outcomes in run.splits.items() if has_classes}
    targets = [] if has_classes else names[:MOST_SCATTERS]
    return {
        "metrics": run.record.metrics,
        "shown_metrics": shown_metrics(run.record.metrics, run.record.baseline),
        "open_catches": catches[:OPEN_CURVES],
        "other_catches": catches[OPEN_CURVES:],
        "few": sum(line.get("few", False) for line in classes),
        "linear_share": run.record.choices.get("linear_share"),
        "calibration": _calibration_text(run),
        "reliability": charts.reliability(scored) if has_classes else None,
        "abstention": charts.accuracy_against_coverage(run.splits) if has_classes else None,
        "thresholds": confidence_thresholds(answers),
        "scatters": {name: charts.predicted_against_true(scored, i) for i, name in enumerate(targets)},
        "worst_classes": classes[:OPEN_CLASSES],
        "other_classes": classes[OPEN_CLASSES:MOST_CLASSES],
        "unlisted_classes": len(classes[MOST_CLASSES:]),
        "shows_images": run.record.shows_samples,
        "pairs": confused_pairs(scored, names),
        "mistakes": list(worst_mistakes(chosen, split)),
    }


def _calibration_text(run: Run) -> str:
    if run.serving == UNCHANGED:
        return "The probabilities as the model gives them."
    shift = ", and a shift to rare classes" if any(run.serving.shift) else ""
    return f"Before and after a temperature of {run.temperature:.3g}{shift}, as the model has them."


def report_on(
    rows: Sequence[ResultRow],
    best: ResultRow,
    warnings: list[str],
    references: dict[str, ResultRow] | None = None,
    in_turn: ResultRow | None = None,
    **entries: object,
) -> tuple[Json, dict[str, bytes]]:
    """Return the results, with any further `entries`, and the report's files. `references` are by cache.

    `in_turn` has the best model's results from folds, which then stand everywhere but in the table.
    """
    described = in_turn or best
    table = [row.as_json((references or {}).get(row.cache), best) for row in rows]
    results = {
        "task": best.dataset.task.name,
        "split": best.split,
        "results": table,
        "best": table[rows.index(best)],
        **described.run.record.worth,
        "warnings": warnings,
        **entries,
    }
    classes = by_class(described, best.split) if best.split else []
    contents = {
        PAGE: page(results, rows, described, classes),
        RESULTS_JSON: versioned_json(results),
        RESULTS_CSV: results_csv(without_absolute_paths(results)),
    }
    if classes:
        contents[CLASSES_CSV] = as_csv(classes)
    return results, contents


def versioned_json(results: Json) -> bytes:
    record = {"format_version": FORMAT_VERSION, **without_absolute_paths(results)}
    return json.dumps(record, indent=2).encode() + b"\n"
