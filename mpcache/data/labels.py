"""Labels that are spelled in more than one way."""

from collections import Counter, defaultdict

from mpcache.data.dataset import MAX_CLASSES, Dataset
from mpcache.data.spelling import appearance, tidied
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log

MAX_TARGET_VALUES = 1_000_000_000  # multilabel targets are held as a matrix of images by labels


def unify_labels(dataset: Dataset, source: object, label_case: str) -> None:
    """Merge labels that look the same. `label_case` decides on case, as `a` and `A` may be two classes."""
    task = dataset.task
    counts = Counter(name for item in dataset.items for name in task.names_in(item.label))
    if not task.has_one_label and len(counts) * len(dataset.items) > MAX_TARGET_VALUES:
        raise MpcacheError(f"{source}: images times labels exceeds the limit of {MAX_TARGET_VALUES:,}.")
    if len(counts) > MAX_CLASSES:
        raise MpcacheError(f"{source} has {len(counts):,} classes; the limit is {MAX_CLASSES:,}.")
    spellings: dict[str, str] = {}
    for label in sorted(map(tidied, counts), key=lambda name: (len(name), name)):
        spellings.setdefault(appearance(label), label)
    tidy = {label: spellings[appearance(label)] for label in counts}
    if lookalikes := [label for label, forms in Counter(tidy.values()).items() if forms > 1]:
        log.warning(
            "Labels that differ only in Unicode form, spaces or invisible characters are merged: %s.",
            some_of(lookalikes),
        )

    cases: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for label, count in counts.items():
        cases[tidy[label].casefold()][tidy[label]] += count
    clashes = [" / ".join(sorted(forms)) for forms in cases.values() if len(forms) > 1]
    if clashes and label_case == "error":
        raise MpcacheError(
            f"{source} has labels that differ only in letter case: {some_of(clashes)}. Correct them, or "
            "give --label-case merge (one class) or --label-case keep (separate classes)."
        )
    if label_case == "merge":
        for label, name in tidy.items():
            forms = cases[name.casefold()]
            tidy[label] = max(sorted(forms), key=forms.__getitem__)
    if any(label != name for label, name in tidy.items()):
        dataset.items = [
            item._replace(label=task.label_of(tidy[name] for name in task.names_in(item.label)))
            for item in dataset.items
        ]
