"""The table of results as text, for the terminal, the page and CSV."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import starmap

from mpcache.runtime.display import HEADLINES, TITLES, blocks_text, metric_text
from mpcache.specs import SUPERGLUE_TASKS, Json

FORMULA_STARTS = ("=", "+", "-", "@")
SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")  # such as the labels -1 and +1
INVISIBLE = "\u200b"  # in front of a formula, it keeps a spreadsheet from running it; mpcache drops it
SKEW = 0.08  # a larger gap between top-1 and balanced accuracy makes top-1 alone misleading
SPACES = {"cosine": "Cosine", "poincare": "Poincaré ball"}


def results_csv(results: Json) -> bytes:
    return as_csv([_flat(row, row == results["best"]) for row in results["results"]])


def as_csv(rows: list[Json], with_header: bool = True) -> bytes:
    file = io.StringIO()
    columns = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(file, list(columns), quoting=csv.QUOTE_NONNUMERIC)
    if with_header:
        writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return file.getvalue().encode(errors="backslashreplace")  # file names need not be text


def growth_cells(growth: list[Json]) -> list[list[str]]:
    """How the estimate of `suggest` has grown with the labels."""
    lines = [["labels", "top-1", "95% interval", "judged on"]]
    for point in growth:
        bounds = " to ".join(metric_text("top1", bound) for bound in point["interval"] or ())
        lines.append(
            [f"{point['labels']:,}", metric_text("top1", point["top1"]), bounds, f"{point['images']:,}"]
        )
    return lines


def by_split(metrics: Json) -> Json:
    """Flatten the metrics into columns such as test_top1."""
    return {f"{split}_{name}": value for split, values in metrics.items() for name, value in values.items()}


def table_to_edit(rows: list[Json]) -> bytes:
    """The byte order mark tells Excel that this is UTF-8. Without it, Excel garbles names when it saves."""
    return "\ufeff".encode() + as_csv(rows)


def inert_label(text: str) -> str:
    return INVISIBLE + text if is_formula(text) else text


def inert_path(path: str) -> str:
    """With ./ in front, a spreadsheet does not read a path as a formula, and the path stays valid."""
    return f"./{path}" if starts_like_formula(path) else path


def is_formula(text: str) -> bool:
    return starts_like_formula(text) and not SIGNED_NUMBER.fullmatch(text)


def starts_like_formula(text: str) -> bool:
    return text.lstrip().startswith(FORMULA_STARTS)


def _flat(row: Json, is_best: bool) -> Json:
    flat = {name: row[name] for name in ("cache", "backbone", "head", "tuning", "run")} | {"best": is_best}
    flat |= by_split(row["metrics"])
    flat["low"], flat["high"] = row["interval"] or (None, None)
    for name in ("versus_linear", "versus_best"):
        versus = row[name] or {}
        flat[name] = versus.get("difference")
        flat[f"{name}_low"], flat[f"{name}_high"] = versus.get("interval") or (None, None)
        flat[f"{name}_verdict"] = versus.get("verdict")
    flat |= {name: row[name] for name in ("validation_error", "trainable_parameters", "seconds")}
    flat["blocks"] = " ".join(map(str, row["blocks"]))
    return flat | {name: row[name] for name in ("from_block", "model_bytes", "latency_ms")}


def _inert(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and is_formula(value) else value


def model_name(result: Json) -> str:
    name = f"{result['head']} with {result['tuning']}" if result["tuning"] else result["head"]
    if result["head"] == "blend":  # the notes below a table name its members
        name = "blend"
    elif result.get("from_block"):
        name += f" from block {result['from_block']}"
    elif result.get("blocks"):
        name += f" on {blocks_text(result['blocks'])}"
    return f"{name}, refitted" if result.get("refitted") else name


def fit_notes(results: Json) -> Iterator[str]:
    """What the shipped model is made of, and what its figures rest on."""
    if members := results["best"]["members"]:
        yield f"The blend is {', '.join(f'{share:.0%} {name}' for name, share in members.items())}."
    if results["refitted"]:
        subject = "Each member whose name ends in refit" if members else "It"
        yield f"{subject} was refitted on the validation images too. Its val figure is from before that."
    if check := results["int8"]:
        before, after = (metric_text(check["metric"], check[kind]) for kind in ("float32", "int8"))
        yield (
            f"The file is in int8, and the table is of float32. On the validation images, its "
            f"{TITLES[check['metric']]} is {after} against {before}."
        )
    if folds := results["cross_validated"]:
        yield (
            f"Since validation has few subjects, {folds['images']:,} images were held out in turn. Only the "
            "table of models and their runs keep the figures of the validation split alone."
        )


def table_cells(results: Json) -> list[list[str]]:
    """The header, and then each row. Columns that would be empty are left out."""
    split = results["split"]
    metric = HEADLINES[results["task"]]
    rows = results["results"]
    has_caches = len({row["cache"] for row in rows}) > 1

    reported = [row["metrics"].get(split, {}) for row in rows]
    is_skewed = any(abs(part.get("top1", 0) - part.get("balanced_accuracy", 0)) > SKEW for part in reported)

    def cell(metrics: Json, name: str) -> str:
        return metric_text(name, metrics[name]) if name in metrics else ""

    def bounds(interval: list[float] | None, signed: bool = False) -> str:
        return " to ".join(metric_text(metric, bound, signed) for bound in interval or ())

    def difference(versus: Json | None) -> str:
        if not versus:
            return ""
        interval = f" ({bounds(versus['interval'], True)})" if versus["interval"] else ""
        return f"{metric_text(metric, versus['difference'], True)}{interval} {versus['verdict']}"

    def versus_best(row: Json) -> str:
        if versus := row["versus_best"]:
            return difference(versus) if results.get("dataset") else versus["verdict"]
        return "best" if len(rows) > 1 and row == results["best"] else ""

    validation: list[Json] = [row["metrics"].get("val", {}) if split == "test" else {} for row in rows]
    columns = [
        ("run", [row["run"] if results.get("dataset") else "" for row in rows]),
        ("cache", [row["cache"] if has_caches else "" for row in rows]),
        ("head", [model_name(row) for row in rows]),
        (f"val {TITLES[metric]}", [cell(metrics, metric) for metrics in validation]),
        (f"{split} {TITLES[metric]}", [cell(metrics, metric) for metrics in reported]),
        ("95% interval", [bounds(row["interval"]) for row in rows]),
        ("balanced", [cell(metrics, "balanced_accuracy") if is_skewed else "" for metrics in reported]),
        ("versus linear", [difference(row["versus_linear"]) for row in rows]),
        ("versus best", [versus_best(row) for row in rows]),
        (f"{split} score", [cell(metrics, "score") for metrics in reported]),
        (
            "parameters",
            [f"{row['trainable_parameters']:,}" if row["trainable_parameters"] else "" for row in rows],
        ),
        ("MB", [f"{row['model_bytes'] / 1e6:,.1f}" if row["model_bytes"] else "" for row in rows]),
        ("ms an image", [f"{row['latency_ms']:,.1f}" if row["latency_ms"] else "" for row in rows]),
        ("seconds", [f"{row['seconds']:.1f}" if row["seconds"] else "" for row in rows]),
    ]
    return _filled(columns)


def series_cells(results: Json) -> list[list[str]]:
    """A line for each task or number of shots, and then one for each group of tasks."""
    rows = results["results"]
    groups = results["groups"]
    if rows[0]["dataset"] and "score" in results["metrics"].get("test", {}):
        return _superglue_cells(results)

    def cell(row: Json, split: str, metric: str) -> str:
        spread = f" ± {metric_text(metric, row['spread'][split][metric])}" if row.get("spread") else ""
        return metric_text(metric, row["metrics"][split][metric]) + spread

    means = [f"Mean of {group['tasks']} of the {group['of']} {name} tasks" for name, group in groups.items()]
    columns = [
        ("task", [row["dataset"] or "" for row in rows] + means),
        ("shots", [str(row["shots"] or "") for row in rows] + [""] * len(groups)),
        ("seeds", [str(len(row["seeds"])) for row in rows] + [""] * len(groups)),
    ]
    for split, metrics in results["metrics"].items():
        metric = next(name for name in ("score", *HEADLINES.values()) if name in metrics)
        cells = [cell(row, split, metric) for row in (*rows, *groups.values())]
        columns.append((f"{split} {TITLES[metric]}", cells))
    return _filled(columns)


def _superglue_cells(results: Json) -> list[list[str]]:
    """The E²VPT paper's table: each task's own metric on its val.jsonl, and their mean."""
    rows = results["results"]
    mean = "mean" if len(rows) == len(SUPERGLUE_TASKS) else f"mean of {len(rows)}"
    scores = [metric_text("score", row["metrics"]["test"]["score"]) for row in (*rows, results)]
    table = [["model", *(row["dataset"] for row in rows), mean], [model_name(results), *scores]]
    if rows[0]["spread"]:
        spreads = [metric_text("score", row["spread"]["test"]["score"]) for row in rows]
        table.append(["± over seeds", *spreads, ""])
    return table


def recall_cells(results: Json) -> list[list[str]]:
    titles = [name.replace("recall_at_", "Recall@") for name in results["recall"]["cosine"]]
    lines = ([SPACES[space], *starmap(metric_text, row.items())] for space, row in results["recall"].items())
    return [["distance", *titles], *lines]


def _filled(columns: list[tuple[str, list[str]]]) -> list[list[str]]:
    kept = ([title, *cells] for title, cells in columns if any(cells))
    return [list(line) for line in zip(*kept, strict=True)]
