"""Labels that are spelled in more than one way, and values that are no labels at all."""

import re
from collections import Counter, defaultdict

from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import MAX_CLASSES, Dataset, Item, Unlabelled
from mpcache.data.spelling import appearance, tidied
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import log

MAX_TARGET_VALUES = 1_000_000_000  # multilabel targets are held as a matrix of images by labels
NOT_YET = re.compile(
    r"(no|missing|without)(label|class|tag|annotation)s?"
    r"|(un|non|not|notyet|tobe)(labell?ed|annotated|tagged|sorted|categori[sz]ed|classified|assigned)"
    r"(yet|(image|img|photo|picture|pic|file|sample)s?|data|pool|set)?"
    r"|(to|needs?)(label|labell?ing|sort|annotate)|todo|tbd"
)
# What pandas and spreadsheets write for a missing value. NA, null, none and unknown are often real classes.
MISSING_VALUE = re.compile(
    r"nan|NaN|NAN|NaT|\\N|\[\]|#N/A|#[A-Z/0]+[!?]|(?i:n/a|n\.a\.|[(<](na|null|none|blank|empty|missing)[)>])"
)
EMPTY_LISTS = {"NA", "None", "null", "NULL", "character(0)"}
PLACEHOLDER = re.compile(r"\?+|[-\u2013\u2014]+")
MOST_GRADES = 7  # more classes of one letter are an alphabet, in which ? and - are classes too
MANY_CLASSES = 20
FEWEST_IDS = 6
DISTINCT_FRACTION = 0.85


def unify_labels(dataset: Dataset, source: object, config: SourceConfig) -> None:
    """Merge labels that look the same. `label_case` decides on case, as `a` and `A` may be two classes."""
    task = dataset.task
    if not task.has_classes:
        return
    _leave_out_unlabelled(dataset, source, config.names_task)
    counts = dataset.class_sizes()
    if not task.has_one_label and len(counts) * len(dataset.items) > MAX_TARGET_VALUES:
        raise MpcacheError(f"{source}: images times labels exceeds the limit of {MAX_TARGET_VALUES:,}.")
    if len(counts) > MAX_CLASSES:
        raise MpcacheError(f"{source} has {len(counts):,} classes; the limit is {MAX_CLASSES:,}.")

    def look(label: str) -> str:
        whole = label.removesuffix(".0")  # a data frame writes 1.0 in a column that has empty cells
        return appearance(whole if whole.isdecimal() else label)

    spellings: dict[str, str] = {}
    for label in sorted(map(tidied, counts), key=lambda name: (len(name), name)):
        spellings.setdefault(look(label), label)
    tidy = {label: spellings[look(tidied(label))] for label in counts}
    if lookalikes := [label for label, forms in Counter(tidy.values()).items() if forms > 1]:
        log.warning(
            "Labels that differ only in Unicode form, spaces, invisible characters or a final .0 "
            "are merged: %s.",
            shortlist(lookalikes),
        )

    cases: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for label, count in counts.items():
        cases[tidy[label].casefold()][tidy[label]] += count
    clashes = [" / ".join(sorted(forms)) for forms in cases.values() if len(forms) > 1]
    if clashes and config.label_case == "error":
        raise MpcacheError(
            f"{source} has labels that differ only in letter case: {shortlist(clashes)}. Correct them, or "
            "give --label-case merge (one class) or --label-case keep (separate classes)."
        )
    if config.label_case == "merge":
        for label, name in tidy.items():
            forms = cases[name.casefold()]
            tidy[label] = max(sorted(forms), key=forms.__getitem__)
    if any(label != name for label, name in tidy.items()):
        dataset.items = [
            item._replace(label=task.make_label(tidy[name] for name in task.names_in(item.label)))
            for item in dataset.items
        ]


def has_no_classes(items: list[Item]) -> bool:
    """Whether nearly every image has a label of its own, such as an id or the file that it came from."""
    labels = {item.path: item.label for item in items}
    return len(set(labels.values())) > DISTINCT_FRACTION * len(labels)


def refuse_other_task(dataset: Dataset, source: object) -> None:
    """Refuse classes that look like lists or measurements. This is for a user who has named no task."""
    if not dataset.task.has_one_label:
        return
    classes = dataset.classes
    known = set(classes)
    parts = {name: re.split(r"\s*[;|,]\s*", name) for name in classes}
    numbers = [name for name in classes if re.fullmatch(r"-?\d+([.,]\d+)?", name)]
    has_fractions = any(not float(number.replace(",", ".")).is_integer() for number in numbers)
    if len(numbers) == len(classes) > MANY_CLASSES and has_fractions:
        problem = f"measurements: {shortlist(classes)}. Give --task regression"
    elif joined := [name for name in classes if len(parts[name]) > 1 and known.issuperset(parts[name])]:
        problem = f"several labels in one: {shortlist(joined)}. Give --task multilabel"
    elif len(classes) >= FEWEST_IDS and has_no_classes(dataset.items):
        problem = f"ids, with one image each: {shortlist(classes, 3)}. Give labels that images share"
    else:
        return
    raise MpcacheError(
        f"The classes of {source} look like {problem} or, if they are classes, --task classification."
    )


def _leave_out_unlabelled(dataset: Dataset, source: object, names_task: bool) -> None:
    task = dataset.task
    classes = set(dataset.class_sizes())
    names = {name for name in classes if NOT_YET.fullmatch(re.sub(r"[\W_]", "", name).casefold())}
    names |= set(filter(MISSING_VALUE.fullmatch, classes))
    if not task.has_one_label:
        names |= classes & EMPTY_LISTS
    placeholders = set(filter(PLACEHOLDER.fullmatch, classes))
    characters = [name for name in classes - placeholders if len(name) == 1 and not name.isdecimal()]
    are_symbols = len(characters) > MOST_GRADES or not all(map(str.isalpha, characters))
    if not are_symbols and len(placeholders) < len(classes):
        names |= placeholders
    names |= _minus_ones(dataset, classes - names, source, names_task)
    if not names:
        return
    kept = []
    for item in dataset.items:
        given = task.names_in(item.label)
        if given and names.issuperset(given) and not EMPTY_LISTS.issuperset(given):
            dataset.skipped.append(Unlabelled(item.path, f"not labelled yet ({given[0]})"))
            dataset.pool.append(item.without_label())
        else:
            kept.append(item._replace(label=task.make_label(name for name in given if name not in names)))
    if not kept:
        raise MpcacheError(
            f"{source} has no labels but {shortlist(sorted(names))}, which means that there is none."
        )
    dataset.items = kept
    dataset.warnings.append(
        f"{shortlist(sorted(names))} means that there is no label, and is not read as a class. "
        "If it is one, rename it."
    )


def _minus_ones(dataset: Dataset, classes: set[str], source: object, names_task: bool) -> set[str]:
    """-1 stands for no label beside names, or classes that count from 0. Beside 1 or -2, it is a class."""
    marks = classes & {"-1", "-1.0"}
    others = {name.removesuffix(".0") for name in classes - marks}
    if not marks or others <= {"1", "+1"} or any(re.fullmatch(r"-\d.*|\+\d", name) for name in others):
        return set()
    is_trained = not marks.isdisjoint(item.label for item in dataset.items if item.split in ("", "train"))
    if not (is_trained and others in ({"0"}, {"0", "1"})):
        return marks
    if not names_task:
        raise MpcacheError(
            f"{source} has the labels -1 and {shortlist(sorted(others))}, and -1 may be a class or stand "
            "for no label. If it is a class, give --task classification. If not, leave those cells empty."
        )
    return set()
