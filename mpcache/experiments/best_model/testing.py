"""Scoring `fit`'s saved candidates on the test split, which happens only after the choice."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch

from mpcache.cache.reader import Cache
from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.skipped import refuse_skipped
from mpcache.deadline import OutOfTimeError, require_time, time_limit
from mpcache.evaluation.scored import Scored
from mpcache.experiments.best_model.finished import Finished
from mpcache.inference.outputs import outputs_for
from mpcache.inference.run_classifier import RunClassifier
from mpcache.runs.run import Run
from mpcache.training.recording import figures_of

TIMED_IMAGES = 16


@dataclass(frozen=True)
class Tester:
    cache: Cache | None
    dataset: Dataset
    device: torch.device
    _seconds: dict[Finished, float] = field(default_factory=dict)

    def expected_seconds(self, candidate: Finished) -> float:
        """How long `score` will take, judging by a few validation images."""
        if "test" in candidate.splits or not (count := len(self.dataset.split("test"))):
            return 0.0
        if candidate not in self._seconds:
            classifier, items = self._classifier(candidate), self.dataset.split("val")[:TIMED_IMAGES]
            self._outputs(classifier, items[:1])  # this loads the model
            started = time.perf_counter()
            self._outputs(classifier, items)
            self._seconds[candidate] = (time.perf_counter() - started) / len(items) * count
        return self._seconds[candidate]

    def score(self, candidate: Finished, seconds: float) -> bool:
        """Add the test split's figures to a candidate, and say whether there was time."""
        dataset, run = self.dataset, candidate.run
        if "test" in candidate.splits or not (items := dataset.split("test")):
            return True
        try:
            with time_limit(seconds):
                require_time()
                outputs = self._outputs(self._classifier(candidate), items)
        except OutOfTimeError:
            return False
        candidate.splits["test"] = Scored.of_served(
            run.task, outputs, dataset.targets(items), run.temperature
        )
        run.training.update(figures_of(candidate.splits, dataset, run.classes, run.temperature))
        candidate.save()
        return True

    def _classifier(self, candidate: Finished) -> RunClassifier:
        return RunClassifier(Run.load(candidate.path), str(self.device), "fp32")

    def _outputs(self, classifier: RunClassifier, items: list[Item]) -> np.ndarray:
        skipped: list[Skipped] = []
        batches = [
            outputs.values for _, outputs in outputs_for(classifier, self.cache, self.dataset, items, skipped)
        ]
        refuse_skipped(self.dataset.root, skipped, strict=True, any_left=True)
        return np.concatenate(batches)
