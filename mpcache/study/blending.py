"""Choosing a blend of finished runs on validation, and assembling it as one run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from mpcache.config.training import CACHED
from mpcache.data.dataset import Dataset
from mpcache.data.groups import group_numbers
from mpcache.heads.blend import BLEND
from mpcache.heads.objectives import OBJECTIVES, Objective
from mpcache.metrics.scores import Scored, lead_in_standard_errors
from mpcache.report.rows import ResultRow
from mpcache.runs.run import BACKBONE_PREFIX, Record, Run
from mpcache.runtime.progress import require_time
from mpcache.specs import FeatureShape, Json
from mpcache.tasks.task import Serving
from mpcache.training.data import TrainingData
from mpcache.training.scoring import Fitted, calibrate_and_score

MOST_MEMBERS = 4
NEW_SHARES = (0.3, 0.5)  # finer steps would fit the noise of a few hundred images
# A new member must lead by this many standard errors, and by more for each part of a pass that it adds.
LEAST_LEAD = 0.25
LEAD_FOR_A_PASS = 2.5
COST_OF_A_HEAD = 0.03  # of a pass

Recipe = dict[ResultRow, float]  # each member's share


def choose_blend(
    leader: ResultRow, rows: Sequence[ResultRow], depth: int, most_ms: float = math.inf
) -> Recipe:
    """Add one member after another to the leader, while one earns its latency, up to `most_ms`."""
    recipe = {leader: 1.0}
    if not _can_join(leader.run):
        return recipe
    dataset = leader.dataset
    objective = _objective(leader.run, dataset)
    groups = group_numbers(dataset.split("val"))
    ms_of_a_pass = (leader.run.record.latency_ms or 0) / _passes([leader.run], depth)

    def errors(tried: Recipe) -> np.ndarray:
        outputs = _outputs([row.run for row in tried], list(tried.values()))
        _, splits = _calibrated(outputs, objective, leader.run)
        return splits["val"].squared_errors(leader.run.record.is_balanced)

    while len(recipe) < MOST_MEMBERS:
        require_time()
        members = [row.run for row in recipe]
        present = errors(recipe)
        earning = []
        for row, share in product(rows, NEW_SHARES):
            passes = _passes([*members, row.run], depth)
            if row in recipe or not _suits(row.run, members) or passes * ms_of_a_pass > most_ms:
                continue
            tried = {member: (1 - share) * old for member, old in recipe.items()} | {row: share}
            blended = errors(tried)
            needed = LEAST_LEAD + LEAD_FOR_A_PASS * (passes - _passes(members, depth))
            if lead_in_standard_errors(present, blended, groups) > needed:
                earning.append((blended.mean(), tried))
        if not earning:
            break
        recipe = min(earning, key=lambda entry: entry[0])[1]
    return recipe


def assemble(runs: Sequence[Run], shares: Sequence[float], data: TrainingData) -> Run:
    """The runs as one. Its features are the frozen blocks that any head reads, and then a tuning's output."""
    first = runs[0]
    if len(runs) == 1:
        return first
    assert data.cache
    depth = data.cache.layout.depth or 1
    tuned = next((run for run in runs if run.tuning), None)
    blocks = sorted({block for run in runs if not run.tuning for block in run.blocks or [depth]})
    shape = data.with_blocks(blocks).shape if data.cache.layout.blocks else data.shape
    shape = FeatureShape.joined([shape, tuned.shape] if tuned else [shape])
    shape = replace(shape, tokens=max(run.shape.tokens for run in runs))
    members: list[Json] = []
    weights = {}
    for number, (run, share) in enumerate(zip(runs, shares, strict=True)):
        parts = [len(blocks)] if run.tuning else [blocks.index(block) for block in run.blocks or [depth]]
        member = {
            "head": run.head,
            "options": run.head_options,
            "parts": parts,
            "tokens": run.shape.tokens,
            "weight": _weight(run, share),
        }
        members.append(member)
        for name, values in run.weights.items():
            weights[name if name.startswith(BACKBONE_PREFIX) else f"heads.{number}.{name}"] = values
    outputs = _outputs(runs, shares)
    is_refitted = [bool(run.record.settings["refit"]) for run in runs]
    objective = _objective(first, data.dataset)
    if all(is_refitted):
        objective.trained_on = torch.from_numpy(
            data.dataset.targets(data.training_items(with_validation=True))
        )
    serving, splits = _calibrated(outputs, objective, first)
    seconds = sum(run.record.training_seconds for run in runs)
    record = Record(
        mode=CACHED,
        trainable_parameters=sum(run.record.trainable_parameters for run in runs),
        choices={"members": {run.path.name: share for run, share in zip(runs, shares, strict=True)}},
        untrained=[name for name in first.classes if all(name in run.record.untrained for run in runs)],
        warnings=first.record.warnings,
        seconds={"train": seconds, "total": seconds},
        settings=_shared_settings(first) | {"refit": any(is_refitted)},
        path_keys={name: key for name, key in first.record.path_keys.items() if name == "source"},
        versions=first.record.versions,
    )
    blend = replace(
        tuned or first,
        blocks=blocks if tuned or blocks != [depth] else [],
        shape=shape,
        bases=data.cache.catalog.bases_for(blocks if data.cache.layout.blocks else ())
        if any(run.bases for run in runs)
        else [],
        head=BLEND,
        head_options={"members": members},
        serving=serving,
        record=record,
        weights=weights,
        novelty=first.novelty and first.novelty | {"columns": _summary_columns(shape, members[0]["parts"])},
        trained_on=np.unique(np.concatenate([run.trained_on for run in runs])),
        validation_outputs=outputs,
        on_folds=None,
    )
    blend.set_outcomes(splits, data.dataset)
    return blend


def _can_join(run: Run) -> bool:
    """A live tuning shares no block with the others."""
    return run.validation_outputs is not None and run.head != BLEND and run.record.mode == CACHED


def _suits(run: Run, members: list[Run]) -> bool:
    """A blend holds each block once. So a member with fewer tokens than another must read them unpooled."""
    runs = [*members, run]
    most = max(each.shape.tokens for each in runs)
    coarser = [each for each in runs if each.shape.tokens < most]
    is_pooled = any(len(each.blocks) > 1 or each.backbone.pool > 1 for each in coarser)
    is_second_tuning = run.tuning and any(member.tuning for member in members)
    return _can_join(run) and not is_pooled and not is_second_tuning


def _passes(runs: list[Run], depth: int) -> float:
    """The blocks that have to run, as a fraction of the backbone's, with the heads."""
    frozen = max(run.from_block or max(run.blocks or [depth]) for run in runs)
    tuned = sum(depth - run.from_block for run in runs if run.from_block)
    return (frozen + tuned) / depth + COST_OF_A_HEAD * len(runs)


def _weight(run: Run, share: float) -> float:
    return share / run.temperature if run.task.has_classes else share


def _outputs(runs: Sequence[Run], shares: Sequence[float]) -> np.ndarray:
    pairs = zip(runs, shares, strict=True)
    return np.sum(
        [np.multiply(_weight(run, share), np.asarray(run.validation_outputs)) for run, share in pairs], axis=0
    )


def _objective(run: Run, dataset: Dataset) -> Objective:
    targets = torch.from_numpy(dataset.targets(dataset.split("train")))
    return OBJECTIVES[run.task](targets, len(run.classes), run.record.settings["balance"])


def _calibrated(outputs: np.ndarray, objective: Objective, like: Run) -> tuple[Serving, dict[str, Scored]]:
    fitted = Fitted(model=None, seconds=0, validation_outputs=torch.from_numpy(outputs))
    return calibrate_and_score(
        like.task, fitted, objective, torch.from_numpy(like.splits["val"].targets), None
    )


def _shared_settings(run: Run) -> Json:
    """Those that all of a fit's candidates have."""
    settings = run.record.settings
    return {name: settings[name] for name in ("source", "seed", "balance", "samples") if name in settings}


def _summary_columns(shape: FeatureShape, parts: list[int]) -> np.ndarray:
    ends = np.cumsum([0, *(summary for summary, _ in shape.widths)])
    return np.concatenate([np.arange(ends[part], ends[part + 1]) for part in parts])
