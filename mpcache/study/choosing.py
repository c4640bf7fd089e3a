"""The one rule by which models are chosen. The test split has no part in it, if there is a validation split.

Only the models that can predict the most of the data's classes take part. They are ranked by their calibrated
squared error. A slower kind of training, or any rival of a default, takes the lead only if it is ahead by
more than a standard error: frozen heads come first, then tunings from a cache, and then live tunings.
"""

from collections.abc import Collection, Sequence

import numpy as np

from mpcache.config.training import LIVE
from mpcache.data.groups import group_numbers
from mpcache.metrics.scores import lead_in_standard_errors
from mpcache.report.rows import ResultRow
from mpcache.study.folds import has_few_groups

ENOUGH_LEAD = 1  # in standard errors
CLEAR_LEAD = 2


def choose(
    rows: Sequence[ResultRow],
    classes: Collection[str] = (),
    default: ResultRow | None = None,
    split: str = "val",
) -> ResultRow:
    fewest = min(len(row.missing_classes(classes)) for row in rows)
    able = [row for row in rows if len(row.missing_classes(classes)) == fewest]
    challengers = _best_of_each_kind(able, split)
    leader = default if default and default in able else challengers[0]
    for challenger in challengers:
        if lead(challenger, leader, split) > ENOUGH_LEAD:
            leader = challenger
    return leader


def in_doubt(rows: Sequence[ResultRow], default: ResultRow) -> list[ResultRow]:
    """The frozen heads to cross-validate: the default and the best, unless that one clearly leads."""
    best = _best_of_each_kind(rows, "val")[0]
    if best is default or not has_few_groups(default.dataset) or lead(best, default, "val") > CLEAR_LEAD:
        return []
    return [row for row in (default, best) if row.run.on_folds is None]


def lead(challenger: ResultRow, leader: ResultRow, split: str) -> float:
    """By how many standard errors the challenger is ahead, image by image."""
    of_leader = leader.errors(split)
    of_challenger = challenger.errors(split)
    items = leader.paired_items(split)
    if leader.run.on_folds and challenger.run.on_folds:
        is_balanced = leader.run.record.is_balanced
        of_leader = np.concatenate([of_leader, leader.run.on_folds.squared_errors(is_balanced)])
        of_challenger = np.concatenate([of_challenger, challenger.run.on_folds.squared_errors(is_balanced)])
        items = items + leader.dataset.split("train")
    return lead_in_standard_errors(of_leader, of_challenger, group_numbers(items))


def _best_of_each_kind(rows: Sequence[ResultRow], split: str) -> list[ResultRow]:
    """From the quickest kind of training to the slowest. Of equals, the first wins."""
    kinds: dict[tuple[bool, bool], list[ResultRow]] = {}
    for row in rows:
        is_tuned = row.run.tuning is not None
        kinds.setdefault((is_tuned, is_tuned and row.run.record.mode == LIVE), []).append(row)
    return [min(kinds[kind], key=lambda row: row.errors(split).mean()) for kind in sorted(kinds)]
