"""Nearest neighbours by the cosine of the summaries, voting with exp(similarity / 0.07).

The head holds every training image's summary. Its logits are the logarithms of the shares of the vote.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.features import Features
from mpcache.heads.head import Examples, SolvedHead
from mpcache.heads.objectives import Objective
from mpcache.specs import FeatureShape, Json

TEMPERATURE = 0.07
NEIGHBOURS = (1, 3, 5, 10, 20, 50)
NEIGHBOURS_WITHOUT_VALIDATION = 10
SPARE_VOTE = 0.01  # shared by all classes, so that none has a logit of minus infinity
SIMILARITIES_AT_A_TIME = 2**26


class NearestNeighbours(SolvedHead):
    reads_tokens = False

    examples: Tensor
    labels: Tensor
    class_weights: Tensor
    neighbours: Tensor

    def __init__(self, shape: FeatureShape, classes: int) -> None:
        super().__init__()
        self.options = {}
        self._count = 0
        self.register_buffer("examples", torch.zeros(0, shape.summary_width))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("class_weights", torch.ones(classes))
        self.register_buffer("neighbours", torch.zeros(1, dtype=torch.int64))

    def forward(self, features: Features) -> Tensor:
        return self._logits(*self._nearest(features.summary, self._count))

    @torch.no_grad()
    def solve(self, train: Examples, validation: Examples | None, objective: Objective, chosen: Json) -> Json:
        summaries, self.labels = train.summaries()
        self.examples = F.normalize(summaries)
        if objective.weights is not None:
            self.class_weights = objective.weights
        self._count = chosen.get("neighbours", min(NEIGHBOURS_WITHOUT_VALIDATION, len(train)))
        if validation:
            summaries, targets = validation.summaries()
            counts = [count for count in NEIGHBOURS if count <= len(train)]
            parts = summaries.split(max(1, SIMILARITIES_AT_A_TIME // len(train)))
            found = [self._nearest(part, counts[-1]) for part in parts]
            similarities, labels = map(torch.cat, zip(*found, strict=True))

            def loss(count: int) -> float:
                return objective.calibrate(
                    lambda rows: self._logits(similarities[rows, :count], labels[rows, :count]), targets
                ).loss

            self._count = min(counts, key=loss)
        self.neighbours.fill_(self._count)
        return {"neighbours": self._count}

    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        """Resize the buffers, whose sizes depend on the training split, and then load them."""
        images = len(state_dict["labels"])
        self._count = int(state_dict["neighbours"])
        self.examples = self.examples.new_empty(images, self.examples.shape[1])
        self.labels = self.labels.new_empty(images)
        return super().load_state_dict(state_dict, *arguments, **options)

    def _nearest(self, summaries: Tensor, count: int) -> tuple[Tensor, Tensor]:
        similarities, positions = F.linear(F.normalize(summaries), self.examples).topk(count)
        return similarities, self.labels[positions]

    def _logits(self, similarities: Tensor, labels: Tensor) -> Tensor:
        votes = (similarities / TEMPERATURE).softmax(1) * self.class_weights[labels]
        classes = len(self.class_weights)
        totals = votes.new_zeros(votes.shape[0], classes).scatter_add(1, labels, votes)
        return (totals / votes.sum(1, keepdim=True) + SPARE_VOTE / classes).log()
