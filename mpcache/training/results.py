"""Fitted models, calibrated on the validation split and then scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from mpcache.heads.objectives import Objective, in_parts
from mpcache.specs import REGRESSION, Json
from mpcache.training.fitting import Fitted
from mpcache.training.metrics import calibration_error, metrics_of, reliability
from mpcache.training.scoring import collect, served_outcomes
from mpcache.training.splits import Split


@dataclass(frozen=True, kw_only=True)
class Scored:
    """One model on one split."""

    task: str
    targets: np.ndarray
    outcomes: np.ndarray
    uncalibrated: np.ndarray  # the outcomes at a temperature of 1

    @property
    def metrics(self) -> dict[str, float]:
        return metrics_of(self.task, self.outcomes, self.targets)

    def reliability(self) -> dict[str, np.ndarray]:
        stages = {"before": self.uncalibrated, "after": self.outcomes}
        return {stage: reliability(self.task, outcomes, self.targets) for stage, outcomes in stages.items()}


@dataclass(frozen=True, kw_only=True)
class Result:
    task: str
    fitted: Fitted
    temperature: float
    rescaling: tuple[list[float], list[float]]
    settings: Json
    splits: dict[str, Scored] = field(default_factory=dict)

    @property
    def metrics(self) -> Json:
        return {name: scored.metrics for name, scored in self.splits.items()}

    @property
    def calibration(self) -> Json | None:
        if self.task == REGRESSION:
            return None
        errors = {
            name: {stage: calibration_error(bins) for stage, bins in scored.reliability().items()}
            for name, scored in self.splits.items()
        }
        return {"temperature": self.temperature, "error": errors}


def score(
    task: str,
    models: Sequence[Fitted],
    objective: Objective,
    validation_targets: Tensor | None,
    test: Split | None,
    settings: Json,
) -> list[Result]:
    """One pass over the test split serves all the models."""
    results = []
    for fitted in models:
        temperature = 1.0
        if fitted.validation_outputs is not None and validation_targets is not None:
            temperature = objective.tempered(fitted.validation_outputs, validation_targets).temperature
        rescaling = objective.rescaling(temperature)
        results.append(
            Result(task=task, fitted=fitted, temperature=temperature, rescaling=rescaling, settings=settings)
        )

    def both_outcomes(index: int, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        rescalings = (results[index].rescaling, objective.rescaling(1))
        return np.stack([served_outcomes(task, outputs, targets, *pair) for pair in rescalings], axis=1)

    def scored(both: np.ndarray, targets: np.ndarray) -> Scored:
        return Scored(task=task, targets=targets, outcomes=both[:, 0], uncalibrated=both[:, 1])

    for index, fitted in enumerate(models):
        if fitted.validation_outputs is not None and validation_targets is not None:
            targets = validation_targets.cpu().numpy()
            parts = in_parts(fitted.validation_outputs, len(targets), objective.outputs)
            outcomes = [both_outcomes(index, values.cpu().numpy(), targets[rows]) for rows, values in parts]
            results[index].splits["val"] = scored(np.concatenate(outcomes), targets)
    if test:
        collected = collect([fitted.model for fitted in models], test, both_outcomes)
        for result, both in zip(results, collected, strict=True):
            result.splits["test"] = scored(both, test.targets.cpu().numpy())
    return results
