"""Calibrating fitted models on the validation split, and then scoring them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from mpcache.evaluation.scored import Scored
from mpcache.heads.objectives import Objective, in_parts
from mpcache.tasks import Task
from mpcache.training.fitting import Fitted
from mpcache.training.scoring import collect, served_outcomes
from mpcache.training.splits import Split


@dataclass(frozen=True)
class ScoredModel:
    fitted: Fitted
    temperature: float
    rescaling: tuple[list[float], list[float]]  # the scale and the shift of its served outputs
    splits: dict[str, Scored] = field(default_factory=dict)


def calibrate_and_score(
    task: Task,
    models: Sequence[Fitted],
    objective: Objective,
    validation_targets: Tensor | None,
    test: Split | None,
) -> list[ScoredModel]:
    """One pass over the test split serves all the models."""
    results: list[ScoredModel] = []

    def both_outcomes(index: int, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        rescalings = (results[index].rescaling, objective.rescaling(1))
        return np.stack([served_outcomes(task, outputs, targets, *pair) for pair in rescalings], axis=1)

    def scored(both: np.ndarray, targets: np.ndarray) -> Scored:
        return Scored(task=task, targets=targets, outcomes=both[:, 0], uncalibrated=both[:, 1])

    for index, fitted in enumerate(models):
        if fitted.validation_outputs is None or validation_targets is None:
            results.append(ScoredModel(fitted, 1.0, objective.rescaling(1.0)))
            continue
        temperature = objective.calibrate(fitted.validation_outputs, validation_targets).temperature
        results.append(ScoredModel(fitted, temperature, objective.rescaling(temperature)))
        targets = validation_targets.cpu().numpy()
        parts = in_parts(fitted.validation_outputs, len(targets), objective.outputs)
        outcomes = [both_outcomes(index, values.cpu().numpy(), targets[rows]) for rows, values in parts]
        results[index].splits["val"] = scored(np.concatenate(outcomes), targets)
    if test:
        collected = collect([fitted.model for fitted in models], test, both_outcomes)
        for result, both in zip(results, collected, strict=True):
            result.splits["test"] = scored(both, test.targets.cpu().numpy())
    return results
