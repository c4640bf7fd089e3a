"""A dataset's labels as the targets of a model that was trained elsewhere. They are matched by name."""

import numpy as np

from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset
from mpcache.data.spelling import appearance, shortest_number
from mpcache.data.tables.columns import UNNAMED_LABEL, plain_name
from mpcache.errors import MpcacheError, shortlist


def match_targets(
    dataset: Dataset, classes: list[str], config: SourceConfig
) -> tuple[np.ndarray, list[str], list[str]]:
    """Return the dataset's targets, the names that they index, and any warnings.

    A class that the model lacks has a negative target, and so its name comes last.
    """
    if not dataset.task.has_classes:
        return _matched_values(dataset, classes, is_named=config.label_column is not None), classes, []
    return _matched_labels(dataset, classes, config.label_case)


def _matched_values(dataset: Dataset, quantities: list[str], is_named: bool) -> np.ndarray:
    """Match regression targets by name. A single column may differ if the user named it or one is unnamed."""
    values = dataset.targets(dataset.items)
    names = [*quantities, *dataset.quantities]
    if len(names) == 2 and (is_named or UNNAMED_LABEL in names):
        return values
    exact = {name: column for column, name in enumerate(dataset.quantities)}
    loose = {plain_name(name): column for name, column in reversed(exact.items())}
    if missing := [name for name in quantities if plain_name(name) not in loose]:
        raise MpcacheError(
            f"The dataset lacks the model's targets {shortlist(missing)}. They are matched by name; "
            "for a single one, give the table and name its column with --label-column."
        )
    return values[:, [exact.get(name, loose[plain_name(name)]) for name in quantities]]


def _matched_labels(
    dataset: Dataset, classes: list[str], label_case: str
) -> tuple[np.ndarray, list[str], list[str]]:
    task = dataset.task
    items = dataset.items
    warnings = []
    by_case = {name.casefold(): name for name in classes}
    found = {name for item in items for name in task.names_in(item.label)}
    alike = _written_otherwise(found, classes)
    unknown = sorted(found - set(classes) - alike.keys())
    respelled = {name: by_case[name.casefold()] for name in unknown if name.casefold() in by_case}
    if respelled and label_case == "error":
        raise MpcacheError(
            f"These labels differ from the model's only in letter case: {shortlist(respelled)}. "
            "Correct them, or give --label-case merge."
        )
    respelled = alike | (respelled if label_case == "merge" else {})
    unknown = [name for name in unknown if name not in respelled]
    if len(unknown) == len(found):
        raise MpcacheError(
            f"No class of the dataset ({shortlist(unknown)}) is one of the model's ({shortlist(classes)}). "
            "Classes are matched by name."
        )
    if unknown:
        effect = "their images count as wrong" if task.has_one_label else "the figures leave them out"
        warnings.append(f"The model lacks these classes, so {effect}: {shortlist(unknown)}.")
    absent = sorted(set(classes) - found - set(respelled.values()))
    if absent and not task.has_one_label:
        warnings.append(
            f"No image here has these labels, so predicting one counts as wrong: {shortlist(absent)}. "
            "If they have columns, add those to --label-column."
        )
    labels = [task.make_label(respelled.get(n, n) for n in task.names_in(item.label)) for item in items]
    names = classes + unknown[::-1] if task.has_one_label else classes
    return task.encode(labels, classes), names, warnings


def _written_otherwise(labels: set[str], classes: list[str]) -> dict[str, str]:
    """Map each label to the model's class that looks the same or is the same number, spelled otherwise."""

    def key(name: str) -> str:
        return shortest_number(appearance(name))

    by_key: dict[str, list[str]] = {}
    for name in classes:
        by_key.setdefault(key(name), []).append(name)
    matches = {label: by_key.get(key(label), []) for label in labels - set(classes)}
    return {label: names[0] for label, names in matches.items() if len(names) == 1 and names[0] not in labels}
