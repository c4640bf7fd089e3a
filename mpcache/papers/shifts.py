"""ImageNet's test sets of distribution shift: the classes that -A and -R keep, and the errors of -C."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from mpcache.config.inputs import IMAGENET_SUBSETS, RESTRICTIONS
from mpcache.data.dataset import Dataset
from mpcache.errors import MpcacheError, require_choice, shortlist
from mpcache.metrics.scores import Scored
from mpcache.papers import datasets
from mpcache.runtime.progress import log
from mpcache.specs import Json


def restriction(asked: str, dataset: Dataset, classes: list[str]) -> tuple[str | None, np.ndarray | None]:
    """Resolve --restrict. Return the subset's name, and a mask of the model's `classes` that it keeps."""
    require_choice("--restrict", asked, RESTRICTIONS)
    name = _recognised(dataset) if asked == "auto" else asked
    if name == "none":
        return None, None
    if not dataset.task.has_one_label:
        raise MpcacheError(f"--restrict is for one class an image, and these are {dataset.task} targets.")
    allowed = {label.casefold() for label in (dataset.classes if name == "source" else _synsets(name))}
    if foreign := [label for label in dataset.classes if label.casefold() not in allowed]:
        raise MpcacheError(f"These classes are not among {name}'s: {shortlist(foreign)}.")
    kept = np.array([label.casefold() in allowed for label in classes])
    log.info("Choosing among the %d of the model's %d classes that %s has.", kept.sum(), len(kept), name)
    return name, kept


def corruption_errors(dataset: Dataset, splits: dict[str, Scored]) -> Json:
    """Return ImageNet-C's errors and mCE, or None for other data. Each severity has equal weight."""
    if not (dataset.task.has_one_label and all(item.group in datasets.GROUPS for item in dataset.items)):
        return {"corruptions": None, "mce": None}
    items = [item for name in splits for item in dataset.split(name)]
    is_wrong = np.concatenate([scored.outcomes["place"] > 0 for scored in splits.values()])
    groups, members = np.unique([item.group for item in items], return_inverse=True)
    by_severity: dict[str, dict[str, float]] = {}
    for group, error in zip(groups, np.bincount(members, is_wrong) / np.bincount(members), strict=True):
        name, severity = str(group).split("/")
        by_severity.setdefault(name, {})[severity] = float(error)
    corruptions: Json = {
        name: {"error": float(np.mean(list(by_severity[name].values()))), "severities": by_severity[name]}
        for name in datasets.CORRUPTIONS
        if name in by_severity
    }
    references = datasets.ALEXNET_ERRORS
    if missing := [name for name in references if len(by_severity.get(name, ())) < len(datasets.SEVERITIES)]:
        log.warning("There is no mCE, since these lack some of the five severities: %s.", shortlist(missing))
        return {"corruptions": corruptions, "mce": None}
    ratios = [corruptions[name]["error"] / reference for name, reference in references.items()]
    return {"corruptions": corruptions, "mce": float(np.mean(ratios))}


def _recognised(dataset: Dataset) -> str:
    """Name the ImageNet subset that has exactly these classes, or includes them and matches the folder."""
    if not dataset.task.has_one_label or not all(re.fullmatch(r"n\d{8}", c) for c in dataset.classes):
        return "none"
    classes = set(dataset.classes)
    folder = re.sub(r"[\W_]", "", dataset.root.name.lower())
    for name in IMAGENET_SUBSETS:
        if classes == _synsets(name) or (classes < _synsets(name) and folder == name.replace("-", "")):
            return name
    return "none"


@cache
def _synsets(name: str) -> set[str]:
    """Read a subset's classes from timm's files. Importing timm would import torch, which ONNX can avoid."""
    timm = find_spec("timm")
    assert timm
    assert timm.origin
    listing = Path(timm.origin).parent / "data" / "_info" / f"{name.replace('-', '_')}_synsets.txt"
    return set(listing.read_text().split())
