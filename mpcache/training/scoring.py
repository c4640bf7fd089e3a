"""A split as training sees it, and models' outputs on it, in float32 and with all tokens."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpcache.data.dataset import Dataset, Item
from mpcache.data.groups import group_numbers
from mpcache.features import Batch, Features
from mpcache.heads.head import Examples
from mpcache.heads.objectives import Objective, in_parts
from mpcache.metrics.scores import Scored, staged_outcomes
from mpcache.runtime.devices import computing_in, upload
from mpcache.runtime.progress import progress
from mpcache.runtime.ranks import Ranks
from mpcache.specs import Json
from mpcache.tasks import Task
from mpcache.tasks.task import Serving

SUMMARIES_AT_A_TIME = 256


class Split(Examples):
    """What training expects of a split, whether its features are cached or computed as needed."""

    noun = "images"  # what messages call its examples
    is_streamed = False  # whether its tokens are read from disk in every epoch

    def __init__(self, dataset: Dataset, items: list[Item], device: torch.device, ranks: Ranks) -> None:
        self.items = items
        self.targets = torch.from_numpy(dataset.targets(items)).to(device)
        self.device = device
        self.ranks = ranks

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def groups(self) -> Tensor:
        return torch.from_numpy(group_numbers(self.items))

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        """Yield this rank's part of each batch for one epoch. The last batch is filled with repeats."""
        raise NotImplementedError

    def rank_batches(self, size: int, whole: bool = False) -> list[np.ndarray]:
        """This rank's consecutive positions, or those of the whole split, in batches."""
        positions = self.ranks.share(len(self), whole)
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def _padded(self, order: np.ndarray, batch_size: int) -> np.ndarray:
        return np.resize(order, math.ceil(len(self) / batch_size) * batch_size)

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(np.ascontiguousarray(values), self.device)

    def _gather_summaries(self, batches: Iterable[Features]) -> Tensor:
        """Join the summaries of this rank's batches with those of the other ranks."""
        parts = []
        with progress("Encoding", len(self.ranks.share(len(self))), self.noun) as advance:
            for features in batches:
                parts.append(features.summary.cpu().numpy().copy())  # a view would keep all the tokens
                advance(len(features.summary))
        return torch.from_numpy(self.ranks.joined(parts)).to(self.device)


@dataclass(kw_only=True)
class Fitted:
    model: Any  # a Head, or a Network
    seconds: float
    validation_outputs: Tensor | None
    choices: Json = field(default_factory=dict)
    history: list[Json] = field(default_factory=list)


def calibrate_and_score(
    task: Task, fitted: Fitted, objective: Objective, validation_targets: Tensor | None, test: Split | None
) -> tuple[Serving, dict[str, Scored]]:
    """Fit the temperature and any thresholds on validation. Return them, and the outcomes of each split."""
    outputs = fitted.validation_outputs
    serving = objective.serving(outputs, validation_targets)
    splits = {}

    def outcomes(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return staged_outcomes(task, serving.applied(values), targets, serving)

    if outputs is not None and validation_targets is not None:
        targets = validation_targets.cpu().numpy()
        parts = in_parts(outputs, len(targets), objective.outputs)
        stages = np.concatenate([outcomes(values.cpu().numpy(), targets[rows]) for rows, values in parts])
        splits["val"] = Scored(task, targets, stages)
    if test:
        [stages] = collect([fitted.model], test, outcomes)
        splits["test"] = Scored(task, test.targets.cpu().numpy(), stages)
    return serving, splits


def compute_outputs(models: Sequence[nn.Module], split: Split) -> list[Tensor]:
    joined = collect(models, split, lambda outputs, targets: outputs)
    return [torch.from_numpy(outputs).to(split.device) for outputs in joined]


@torch.no_grad()
def collect(
    models: Sequence[nn.Module], split: Split, keep: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> list[np.ndarray]:
    """Run the models on a split, and gather what `keep` returns. Every rank gets each image's row once."""
    count = len(split.ranks.share(len(split)))
    done = 0
    kept: dict[int, np.ndarray] = {}  # filled in place: joining batches would double the memory
    with progress("Scoring", count, split.noun) as advance:
        for inputs, targets in _batches(models, split):
            with computing_in("fp32", split.device):
                for index, model in enumerate(models):
                    rows = keep(model(inputs).cpu().numpy(), targets.cpu().numpy())
                    if index not in kept:
                        kept[index] = np.empty((count, *rows.shape[1:]), rows.dtype)
                    kept[index][done : done + len(rows)] = rows
            done += len(targets)
            advance(len(targets))
    return [split.ranks.joined([kept[index]] if count else []) for index in range(len(models))]


def _batches(models: Sequence[nn.Module], split: Split) -> Iterator[Batch]:
    if any(getattr(model, "reads_tokens", True) for model in models):
        return split.in_order()
    summary, targets = split.summaries()
    parts = (slice(rows[0], rows[-1] + 1) for rows in split.rank_batches(SUMMARIES_AT_A_TIME))
    return (Batch(Features.of_summary(summary[part]), targets[part]) for part in parts)
