"""Where one model goes wrong on one split."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from mpcache.specs import CLASSIFICATION, MULTILABEL, REGRESSION, Json
from mpcache.training.metrics import class_counts, metrics_by_target, probabilities_of, squared_errors
from mpcache.training.results import Scored

MISTAKES, PAIRS = 24, 10


class Mistake(NamedTuple):
    position: int  # in the split
    truth: str
    answer: str


def by_class(scored: Scored, names: list[str]) -> list[Json]:
    """Worst first. A precision or recall of no images is None."""
    if scored.task == REGRESSION:
        by_target = metrics_by_target(names, scored.outcomes, scored.targets)
        rows: list[Json] = [{"target": name, **figures} for name, figures in by_target.items()]
        return sorted(rows, key=lambda row: row["r2"])
    counts = (values.tolist() for values in class_counts(scored.task, scored.outcomes, scored.targets))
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
    if scored.task != CLASSIFICATION:
        return []
    is_wrong, sizes = scored.outcomes["place"] > 0, np.bincount(scored.targets)
    pairs = Counter(zip(scored.targets[is_wrong], scored.outcomes["predicted"][is_wrong], strict=True))
    return [
        {"truth": names[truth], "answer": names[answer], "images": count, "share": count / sizes[truth]}
        for (truth, answer), count in pairs.most_common(PAIRS)
    ]


def worst_mistakes(scored: Scored, names: list[str]) -> list[Mistake]:
    """The most confident ones or, for regression, the largest."""
    outcomes, targets = scored.outcomes, scored.targets
    if scored.task == CLASSIFICATION:
        gravity = outcomes["confidence"] * (outcomes["place"] > 0)
    elif scored.task == MULTILABEL:
        gravity = (outcomes * (1 - 2 * targets)).max(axis=1)
    else:
        gravity = squared_errors(REGRESSION, outcomes, targets)

    def described(i: int) -> tuple[str, str]:
        if scored.task == CLASSIFICATION:
            return names[targets[i]], f"{names[outcomes['predicted'][i]]} ({gravity[i]:.1%})"
        if scored.task == MULTILABEL:
            worst = (outcomes[i] * (1 - 2 * targets[i])).argmax()
            truth = f"{'' if targets[i, worst] else 'no '}{names[worst]}"
            return truth, f"{names[worst]} ({probabilities_of(MULTILABEL, outcomes[i])[worst]:.1%})"
        worst = (np.abs(outcomes[i] - targets[i]) / (targets.std(axis=0) + 1e-30)).argmax()
        return f"{names[worst]} {targets[i, worst]:.6g}", f"{outcomes[i, worst]:.6g}"

    order = np.argsort(-gravity, stable=True)[:MISTAKES].tolist()
    return [Mistake(i, *described(i)) for i in order if gravity[i] > 0]
