"""Formatting metrics, and text from the user's data, for display."""

import unicodedata
from collections.abc import Sequence

from mpcache.specs import Json

HEADLINES = {"classification": "top1", "multilabel": "map", "regression": "mae"}  # each task's main metric
TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "balanced_accuracy": "balanced",
    "map": "mAP",
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "auroc": "AUROC",
    "accuracy": "accuracy",  # these four are SuperGLUE's
    "f1a": "F1a",
    "f1": "F1",
    "score": "score",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
}
PLAIN_NUMBERS = ("mae", "rmse", "r2")
DIRECTION_CONTROLS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def metric_text(name: str, value: float | None, signed: bool = False) -> str:
    if value is None:
        return "-"
    style = ".1%"
    if name in PLAIN_NUMBERS:
        style = ",.0f" if 1e3 <= abs(value) < 1e7 else ".4g"
    return format(value, f"+{style}" if signed else style)


def shown_metrics(metrics: Json, baseline: Json) -> list[str]:
    """The names of the metrics that some split has. With five classes or fewer, top-5 says nothing."""
    names = [name for name in TITLES if any(name in values for values in metrics.values())]
    has_few_classes = baseline and all(values.get("top5") == 1 for values in baseline.values())
    return [name for name in names if not (name == "top5" and has_few_classes)]


def printable(text: object) -> str:
    """Escape control characters, and the bytes of file names that are not valid text."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") or c in DIRECTION_CONTROLS else c
        for c in str(text)
    )


def blocks_text(numbers: Sequence[int]) -> str:
    noun = "blocks" if len(numbers) > 1 else "block"
    return f"{noun} {', '.join(map(str, numbers))}"


def short_name(head: str, tuning: str | None, blocks: Sequence[int] | None, from_block: int | None) -> str:
    """A model's name without spaces, such as mp-lora-from8."""
    parts = [head, tuning]
    if blocks:
        parts.append(f"block{'+'.join(map(str, blocks))}")
    if from_block:
        parts.append(f"from{from_block}")
    return "-".join(filter(None, parts))


def label_text(label: str | list[str] | dict[str, float]) -> str:
    """A class, several labels, or a regression's values."""
    if isinstance(label, dict):
        return ", ".join(f"{name} {value:.7g}" for name, value in label.items())
    return label if isinstance(label, str) else ", ".join(label) or "(no label)"
