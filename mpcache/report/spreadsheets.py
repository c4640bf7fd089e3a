"""Results as CSV, in which no user's text can act as a formula."""

import csv
import io
import re

from mpcache.specs import Json

FORMULA_STARTS = ("=", "+", "-", "@")
SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")  # such as the labels -1 and +1


def results_csv(results: Json) -> bytes:
    return as_csv([_flat(row, row == results["best"]) for row in results["results"]])


def as_csv(rows: list[Json], with_header: bool = True) -> bytes:
    file = io.StringIO()
    writer = csv.DictWriter(
        file, list(dict.fromkeys(name for row in rows for name in row)), quoting=csv.QUOTE_NONNUMERIC
    )
    if with_header:
        writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)
    return file.getvalue().encode(errors="backslashreplace")  # file names need not be text


def by_split(metrics: Json) -> Json:
    """Flatten the metrics into columns such as test_top1."""
    return {f"{split}_{name}": value for split, figures in metrics.items() for name, value in figures.items()}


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
