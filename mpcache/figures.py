"""How figures of merit are named and written for people."""

TITLES = {
    "top1": "top-1",
    "top5": "top-5",
    "balanced_accuracy": "balanced",
    "map": "mAP",
    "macro_f1": "macro F1",
    "micro_f1": "micro F1",
    "auroc": "AUROC",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
}
PLAIN_NUMBERS = ("mae", "rmse", "r2")


def figure_text(name: str, value: float | None, signed: bool = False) -> str:
    if value is None:
        return "-"
    return format(value, ("+" if signed else "") + (".4g" if name in PLAIN_NUMBERS else ".1%"))
