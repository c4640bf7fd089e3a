"""A model's results class by class: their intervals, what a threshold would catch, and what has changed."""

import math
from collections import Counter
from decimal import ROUND_FLOOR, Context

import numpy as np

from mpcache.data.groups import group_numbers
from mpcache.metrics.scores import Scored, class_intervals
from mpcache.report.rows import ResultRow
from mpcache.specs import Json

HANDFUL = 10  # of independent images; a class with fewer is flagged
MOST_PAIRS = 10
WANTED_RECALLS = (0.5, 0.8, 0.9, 0.95, 0.99)
POINTS_OF_A_CURVE = 60
MOST_CHANGES = 1000  # of the images that got better, and of those that got worse


def by_class(row: ResultRow, split: str) -> list[Json]:
    """Return each class's or target's metrics, worst first. Precision or recall over no images is None."""
    scored = row.run.splits[split]
    task = scored.task
    if by_target := scored.by_target(row.names):
        rows: list[Json] = [{"target": name, **metrics} for name, metrics in by_target.items()]
        return sorted(rows, key=lambda line: line["r2"])
    groups = group_numbers(row.dataset.split(split))
    recalls, precisions = (
        class_intervals(marks, groups) for marks in task.marks(scored.outcomes, scored.targets)
    )
    counts = (values.tolist() for values in task.class_counts(scored.outcomes, scored.targets))
    rows = []
    for index, hits, true, predicted in zip(*counts, strict=True):
        line = {
            "class": row.names[index],
            "images": true,
            "precision": hits / predicted if predicted else None,
            "recall": hits / true if true else None,
            "f1": 2 * hits / (true + predicted),
        }
        for name, intervals in (("precision", precisions), ("recall", recalls)):
            line[f"{name}_low"], line[f"{name}_high"], _ = intervals.get(index, (None, None, 0))
        rows.append(line | {"few": index not in recalls or recalls[index][2] < HANDFUL})
    return sorted(rows, key=lambda line: (line["f1"], -line["images"]))


def confused_pairs(scored: Scored, names: list[str]) -> list[Json]:
    if not scored.task.has_one_label:
        return []
    is_wrong = scored.outcomes["place"] > 0
    sizes = Counter(scored.targets.tolist())
    pairs = Counter(zip(scored.targets[is_wrong], scored.outcomes["predicted"][is_wrong], strict=True))
    return [
        {"truth": names[truth], "answer": names[answer], "images": count, "share": count / sizes[truth]}
        for (truth, answer), count in pairs.most_common(MOST_PAIRS)
    ]


def catch(splits: dict[str, Scored], split: str, index: int) -> Json:
    """One class's precision-recall curve on a split, and what some thresholds on its probability catch there.

    The thresholds come from validation, if that has more than a handful of the class.
    """
    present, absent = _sorted_probabilities(splits[split], index)
    of_validation = _sorted_probabilities(splits["val"], index)[0] if "val" in splits else present[:0]
    chosen_on = of_validation if len(of_validation) >= HANDFUL else present

    def counts(threshold: float) -> Json:
        caught, false_alarms = (len(part) - int(part.searchsorted(threshold)) for part in (present, absent))
        return {
            "threshold": threshold,
            "caught": caught,
            "false_alarms": false_alarms,
            "recall": caught / len(present),
            "precision": caught / max(1, caught + false_alarms),
        }

    wanted = (chosen_on[len(chosen_on) - math.ceil(recall * len(chosen_on))] for recall in WANTED_RECALLS)
    thresholds = dict.fromkeys(_rounded_down(value) for value in wanted if value > 0)
    points = present[present > 0][:: math.ceil(len(present) / POINTS_OF_A_CURVE)]
    return {
        "images": len(present),
        "others": len(absent),
        "chosen_on": "val" if chosen_on is of_validation else split,
        "thresholds": list(map(counts, thresholds)),
        "curve": list(map(counts, points[::-1].tolist())),
    }


def _sorted_probabilities(scored: Scored, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A class's probabilities on the images that have it, and on the others."""
    probabilities = scored.task.class_probabilities(scored.outcomes, index)
    is_present = scored.targets == index if scored.task.has_one_label else scored.targets[:, index] > 0
    return np.sort(probabilities[is_present]), np.sort(probabilities[~is_present])


def _rounded_down(probability: float) -> float:
    """To three digits, so that it can be typed as it is printed."""
    return float(Context(prec=3, rounding=ROUND_FLOOR).create_decimal_from_float(probability))


def _wrong_labels(scored: Scored) -> np.ndarray:
    """For each image, how many labels were missed or wrongly given."""
    wrong = [marks.images[~marks.are_hits] for marks in scored.task.marks(scored.outcomes, scored.targets)]
    return np.bincount(np.concatenate(wrong), minlength=len(scored.targets))


def changes(old: ResultRow, new: ResultRow, split: str) -> Json:
    """What got better and worse from one model to another. Both rows must have the same images."""
    task = new.dataset.task
    key, metric = ("class", "f1") if task.has_classes else ("target", "mae")
    before, after = ({line[key]: line for line in by_class(row, split)} for row in (old, new))
    classes = []
    for name in before | after:
        lines = {"old": before.get(name, {}), "new": after.get(name, {})}
        change = task.merit(lines["new"].get(metric, 0) - lines["old"].get(metric, 0))
        classes.append({"name": name, "change": change, **lines})
    scored = (old.run.splits[split], new.run.splits[split])
    old_sizes, new_sizes = (task.mistake_sizes(each.outcomes, each.targets).clip(0) for each in scored)
    gains = old_sizes - new_sizes
    if task.has_classes:  # only a mistake that has come or gone is a change
        gains = np.sign(_wrong_labels(scored[0]) - _wrong_labels(scored[1])) * (1 + np.abs(gains))
    items = new.dataset.split(split)

    def images(sizes: np.ndarray) -> list[Json]:
        rows = np.argsort(-sizes, stable=True)[: min(MOST_CHANGES, (sizes > 0).sum())].tolist()
        return [
            {
                "path": items[row].path,
                "label": new.dataset.plain_label(items[row].label),
                "old": old.mistake(split, row)[1],
                "new": new.mistake(split, row)[1],
            }
            for row in rows
        ]

    return {
        "old": str(old.run.path),
        "new": str(new.run.path),
        "split": split,
        "images": len(items),
        "versus_old": new.versus(old),
        "classes": sorted(classes, key=lambda line: line["change"]),
        "better": int((gains > 0).sum()),
        "worse": int((gains < 0).sum()),
        "better_images": images(gains),
        "worse_images": images(-gains),
    }
