"""The table of results: one row for each model, whose figures are means over its seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mpcache.data.dataset import Dataset, Item
from mpcache.data.splits import group_key
from mpcache.report.intervals import Estimate, difference_interval, estimate, interval
from mpcache.specs import REGRESSION, BackboneSpec, Json
from mpcache.training.metrics import squared_errors
from mpcache.training.network import parameter_count
from mpcache.training.results import Result


class Trial(NamedTuple):
    seed: int
    run: str
    result: Result


@dataclass(frozen=True, kw_only=True, eq=False)
class Contender:
    cache: str
    backbone: BackboneSpec
    dataset: Dataset
    head: str
    tuning: str | None = None
    trials: list[Trial]
    shows_images: bool = True

    @property
    def split(self) -> str | None:
        """The one that is reported."""
        return next((name for name in ("test", "val") if name in self.trials[0].result.splits), None)

    @property
    def items(self) -> list[Item]:
        return [item for item in self.dataset.items if item.split == self.split]

    @cached_property
    def shipped(self) -> Trial:
        return min(self.trials, key=_validation_error) if len(self.trials) > 1 else self.trials[0]

    @cached_property
    def validation_error(self) -> float:
        return float(np.mean([_validation_error(trial) for trial in self.trials]))

    @cached_property
    def estimate(self) -> Estimate:
        """Images go by their content, which pairs them between caches that list them differently."""
        assert self.split
        items, scored = self.items, [trial.result.splits[self.split] for trial in self.trials]
        order = sorted(range(len(items)), key=lambda index: (items[index].content, items[index].label))
        numbers: dict[str | bytes, int] = {}
        groups = [numbers.setdefault(group_key(items[i]) or items[i].content, len(numbers)) for i in order]
        trials = [one.outcomes[order] for one in scored]
        return estimate(self.dataset.task, trials, scored[0].targets[order], np.array(groups))

    def row(self, linear: "Contender | None" = None, best: "Contender | None" = None) -> Json:
        seeds: list[Json] = [
            {"seed": seed, "run": run, "metrics": result.metrics, "seconds": result.fitted.seconds}
            for seed, run, result in self.trials
        ]
        return {
            "cache": self.cache,
            "backbone": self.backbone.name,
            "head": self.head,
            "tuning": self.tuning,
            "run": self.shipped.run,
            "metrics": reduced([one["metrics"] for one in seeds], np.mean),
            "interval": interval(self.estimate) if self.split else None,
            "versus_linear": self._versus(linear),
            "versus_best": self._versus(best),
            "validation_error": self.validation_error if "val" in seeds[0]["metrics"] else None,
            "trainable_parameters": parameter_count(self.shipped.result.fitted.model),
            "seconds": float(np.mean([one["seconds"] for one in seeds])),
            "seeds": seeds,
        }

    def _versus(self, other: "Contender | None") -> Json | None:
        if other is None or other is self:
            return None
        difference, bounds = (
            self.estimate.value - other.estimate.value,
            difference_interval(self.estimate, other.estimate),
        )
        is_better = (difference > 0) != (self.dataset.task == REGRESSION)
        is_tie = bounds is None or bounds[0] <= 0 <= bounds[1]
        verdict = "tie" if is_tie else "better" if is_better else "worse"
        return {"difference": difference, "interval": bounds, "verdict": verdict}


def reduced(metrics: list[Json], reduce: Callable[[list[float]], Any]) -> Json:
    """Of the figures that all have: only tasks of two classes have an AUROC."""
    return {
        split: {
            name: float(reduce([one[split][name] for one in metrics]))
            for name in figures
            if all(name in one[split] for one in metrics)
        }
        for split, figures in metrics[0].items()
        if all(split in one for one in metrics)
    }


def best_of(contenders: Sequence[Contender]) -> Contender:
    """The lowest calibrated Brier score on validation, which is far less noisy than accuracy there."""
    return min(contenders, key=lambda contender: contender.validation_error)


def _validation_error(trial: Trial) -> float:
    scored = trial.result.splits["val"]
    balanced = trial.result.settings["balance"]
    return float(squared_errors(scored.task, scored.outcomes, scored.targets, balanced).mean(dtype=float))
