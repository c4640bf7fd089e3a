"""The table of results: one row for each model, whose metrics are means over its seeds."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.groups import group_numbers
from mpcache.metrics.scores import Estimate, difference_interval, estimate, interval
from mpcache.runs.run import Run
from mpcache.specs import Json


@dataclass(frozen=True, eq=False)
class ResultRow:
    cache: str
    dataset: Dataset
    runs: list[Run]  # one for each seed, with its outcomes on the dataset
    class_names: list[str] | None = None  # if the dataset has classes that the runs lack
    sizes_in_training: dict[str, int] | None = None  # of the splits, if val has since taken in other images

    @property
    def run(self) -> Run:
        """The seed that is best on validation."""
        if len(self.runs) == 1:
            return self.runs[0]
        return min(self.runs, key=lambda run: _squared_errors(run, "val").mean(dtype=float))

    @property
    def split(self) -> str | None:
        """The split that is reported."""
        return next((name for name in reversed(SPLITS) if name in self.runs[0].splits), None)

    @property
    def names(self) -> list[str]:
        return self.class_names or self.run.classes

    def mistake(self, split: str, position: int) -> tuple[str, str]:
        """An image's truth and the model's answer, in words."""
        scored = self.run.splits[split]
        return scored.task.describe_mistake(position, self.names, scored.outcomes, scored.targets)

    def on(self, split: str, items: Collection[Item]) -> "ResultRow":
        """The results on only these images of a split."""
        is_kept = np.array([item in items for item in self.dataset.split(split)])
        dataset = replace(self.dataset, items=list(compress(self.dataset.split(split), is_kept)))
        run = replace(self.run, splits={split: self.run.splits[split][is_kept]})
        return replace(self, dataset=dataset, runs=[run])

    def missing_classes(self, classes: Collection[str]) -> list[str]:
        """Those of the classes that the model cannot predict."""
        learned = set(self.run.classes) - set(self.run.record.untrained)
        return [name for name in classes if name not in learned]

    def paired_items(self, split: str) -> list[Item]:
        """A split's images in the order of `errors`, which is the same in every cache."""
        items = self.dataset.split(split)
        return [items[index] for index in self._order(split)]

    def errors(self, split: str) -> np.ndarray:
        """Each image's calibrated squared error, as a mean over the seeds. Accuracy is far noisier."""
        errors = np.mean([_squared_errors(run, split) for run in self.runs], axis=0, dtype=float)
        return errors[self._order(split)]

    @cached_property
    def estimate(self) -> Estimate:
        assert self.split
        order = self._order(self.split)
        trials = [run.splits[self.split].outcomes[order] for run in self.runs]
        targets = self.runs[0].splits[self.split].targets[order]
        return estimate(self.dataset.task, trials, targets, group_numbers(self.paired_items(self.split)))

    def as_json(self, linear: "ResultRow | None", best: "ResultRow") -> Json:
        seeds: list[Json] = [
            {
                "seed": run.record.seed,
                "run": str(run.path),
                "metrics": run.record.metrics,
                "seconds": run.record.training_seconds,
            }
            for run in self.runs
        ]
        run = self.run
        is_scored = self.split == best.split  # `fit` may have had no time to test this row
        return {
            "cache": self.cache,
            "backbone": run.backbone.name,
            "head": run.head,
            "tuning": run.tuning,
            "blocks": run.blocks,
            "from_block": run.from_block,
            "members": run.record.choices.get("members"),
            "refitted": bool(run.record.settings.get("refit")),
            "run": str(run.path),
            "metrics": reduced([seed["metrics"] for seed in seeds], np.mean),
            "interval": interval(self.estimate) if self.split and is_scored else None,
            "versus_linear": self.versus(linear) if is_scored else None,
            "versus_best": self.versus(best),
            "validation_error": float(self.errors("val").mean()) if "val" in run.splits else None,
            "trainable_parameters": run.record.trainable_parameters,
            "model_bytes": run.record.model_bytes,
            "latency_ms": run.record.latency_ms,
            "seconds": float(np.mean([seed["seconds"] for seed in seeds])),
            "seeds": seeds,
        }

    def _order(self, split: str) -> list[int]:
        items = self.dataset.split(split)
        return sorted(range(len(items)), key=lambda index: (items[index].content, items[index].label))

    def versus(self, other: "ResultRow | None") -> Json | None:
        if other is None or other is self or other.split != self.split:
            return None
        difference = self.estimate.value - other.estimate.value
        bounds = difference_interval(self.estimate, other.estimate)
        verdict = "better" if self.dataset.task.merit(difference) > 0 else "worse"
        if bounds is None or bounds[0] <= 0 <= bounds[1]:
            verdict = "tie"
        return {"difference": difference, "interval": bounds, "verdict": verdict}


def reduced(metrics: list[Json], reduce: Callable[[list[float]], Any]) -> Json:
    """Apply `reduce`, such as the mean, to each metric that all the runs have. AUROC needs two classes."""
    result = {}
    for split in metrics[0]:
        if all(split in run for run in metrics):
            names = [name for name in metrics[0][split] if all(name in run[split] for run in metrics)]
            result[split] = {name: float(reduce([run[split][name] for run in metrics])) for name in names}
    return result


def _squared_errors(run: Run, split: str) -> np.ndarray:
    return run.splits[split].squared_errors(run.record.is_balanced)
