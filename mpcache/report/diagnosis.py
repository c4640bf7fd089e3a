"""Where one model goes wrong on one split."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from mpcache.evaluation.scored import Scored
from mpcache.specs import Json

MISTAKES, PAIRS = 24, 10


class Mistake(NamedTuple):
    position: int  # in the split
    truth: str
    answer: str


def by_class(scored: Scored, names: list[str]) -> list[Json]:
    """Return each class's or target's metrics, worst first. Precision or recall over no images is None."""
    if by_target := scored.task.metrics_by_target(names, scored.outcomes, scored.targets):
        rows: list[Json] = [{"target": name, **figures} for name, figures in by_target.items()]
        return sorted(rows, key=lambda row: row["r2"])
    counts = (values.tolist() for values in scored.task.class_counts(scored.outcomes, scored.targets))
    rows = [
        {
            "class": names[index],
            "images": true,
            "precision": hits / predicted if predicted else None,
            "recall": hits / true if true else None,
            "f1": 2 * hits / (true + predicted),
        }
        for index, hits, true, predicted in zip(*counts, strict=True)
    ]
    return sorted(rows, key=lambda row: (row["f1"], -row["images"]))


def confused_pairs(scored: Scored, names: list[str]) -> list[Json]:
    if not scored.task.has_one_label:
        return []
    is_wrong = scored.outcomes["place"] > 0
    sizes = Counter(scored.targets.tolist())
    pairs = Counter(zip(scored.targets[is_wrong], scored.outcomes["predicted"][is_wrong], strict=True))
    return [
        {"truth": names[truth], "answer": names[answer], "images": count, "share": count / sizes[truth]}
        for (truth, answer), count in pairs.most_common(PAIRS)
    ]


def worst_mistakes(scored: Scored, names: list[str]) -> list[Mistake]:
    """Return the most confident mistakes or, for regression, the largest."""
    task, outcomes, targets = scored.task, scored.outcomes, scored.targets
    sizes = task.mistake_sizes(outcomes, targets)
    order = np.argsort(-sizes, stable=True)[:MISTAKES].tolist()
    return [Mistake(i, *task.describe_mistake(i, names, outcomes, targets)) for i in order if sizes[i] > 0]
