"""The table of results: one row for each model, whose figures are means over its seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mpcache.data.dataset import Dataset, Item
from mpcache.data.splits import group_numbers
from mpcache.evaluation.intervals import Estimate, difference_interval, estimate, interval
from mpcache.evaluation.scored import Scored
from mpcache.runs.run import Run
from mpcache.specs import Json


class Trial(NamedTuple):
    """One seed's run, and each image's outcome."""

    path: str
    run: Run
    splits: dict[str, Scored]


@dataclass(frozen=True, eq=False)
class ResultRow:
    cache: str
    dataset: Dataset
    trials: list[Trial]

    @property
    def split(self) -> str | None:
        """The split that is reported."""
        return next((name for name in ("test", "val") if name in self.trials[0].splits), None)

    @property
    def items(self) -> list[Item]:
        return [item for item in self.dataset.items if item.split == self.split]

    @cached_property
    def best_trial(self) -> Trial:
        """The seed that is best on validation."""
        return min(self.trials, key=_validation_error) if len(self.trials) > 1 else self.trials[0]

    @cached_property
    def validation_error(self) -> float:
        return float(np.mean([_validation_error(trial) for trial in self.trials]))

    @cached_property
    def estimate(self) -> Estimate:
        """The headline figure's estimate. Images are sorted by content, to pair them across caches."""
        assert self.split
        items, scored = self.items, [trial.splits[self.split] for trial in self.trials]
        order = sorted(range(len(items)), key=lambda index: (items[index].content, items[index].label))
        groups = group_numbers(items[index] for index in order)
        trials = [one.outcomes[order] for one in scored]
        return estimate(self.dataset.task, trials, scored[0].targets[order], groups)

    def as_json(self, linear: "ResultRow | None" = None, best: "ResultRow | None" = None) -> Json:
        facts = [(trial.path, trial.run.training) for trial in self.trials]
        seeds: list[Json] = [
            {
                "seed": one["settings"]["seed"],
                "run": path,
                "metrics": one["metrics"],
                "seconds": one["seconds"]["train"],
            }
            for path, one in facts
        ]
        run = self.best_trial.run
        is_scored = self.split == (best or self).split  # `fit` may have had no time to test this row
        return {
            "cache": self.cache,
            "backbone": run.backbone.name,
            "head": run.head,
            "tuning": run.tuning,
            "blocks": run.blocks,
            "from_block": run.from_block,
            "run": self.best_trial.path,
            "metrics": reduced([one["metrics"] for one in seeds], np.mean),
            "interval": interval(self.estimate) if self.split and is_scored else None,
            "versus_linear": self._versus(linear) if is_scored else None,
            "versus_best": self._versus(best),
            "validation_error": self.validation_error if "val" in seeds[0]["metrics"] else None,
            "trainable_parameters": run.training["trainable_parameters"],
            "model_bytes": run.training.get("model_bytes"),
            "latency_ms": run.training.get("latency_ms"),
            "seconds": float(np.mean([one["seconds"] for one in seeds])),
            "seeds": seeds,
        }

    def _versus(self, other: "ResultRow | None") -> Json | None:
        if other is None or other is self or other.split != self.split:
            return None
        difference, bounds = (
            self.estimate.value - other.estimate.value,
            difference_interval(self.estimate, other.estimate),
        )
        is_better = self.dataset.task.merit(difference) > 0
        is_tie = bounds is None or bounds[0] <= 0 <= bounds[1]
        verdict = "tie" if is_tie else "better" if is_better else "worse"
        return {"difference": difference, "interval": bounds, "verdict": verdict}


def reduced(metrics: list[Json], reduce: Callable[[list[float]], Any]) -> Json:
    """Apply `reduce`, such as the mean, to each figure that all metrics have. AUROC needs two classes."""
    return {
        split: {
            name: float(reduce([one[split][name] for one in metrics]))
            for name in figures
            if all(name in one[split] for one in metrics)
        }
        for split, figures in metrics[0].items()
        if all(split in one for one in metrics)
    }


def best_of(rows: Sequence[ResultRow]) -> ResultRow:
    """Pick the row with the lowest calibrated Brier score on validation. Accuracy there is far noisier."""
    return min(rows, key=lambda row: row.validation_error)


def squared_errors(run: Run, scored: Scored) -> np.ndarray:
    return scored.task.squared_errors(scored.outcomes, scored.targets, run.training["settings"]["balance"])


def _validation_error(trial: Trial) -> float:
    return float(squared_errors(trial.run, trial.splits["val"]).mean(dtype=float))
