"""Efficient probing (Psomas et al., ICLR 2026): learned queries pool the tokens.

Each query attends over the raw tokens and pools its own slice of one linear map of them. The map is
applied after the pooling, which gives the same values for far less work.
"""

import math

import torch
from torch import Tensor, nn

from mpcache.features import Features
from mpcache.heads.head import Head
from mpcache.heads.layers import zero_classifier
from mpcache.specs import TASK_NAMES, FeatureShape

QUERIES = 32


class AttentiveProbe(Head):
    tasks = TASK_NAMES
    learning_rate = 1e-3

    def __init__(self, shape: FeatureShape, classes: int) -> None:
        super().__init__()
        self.options = {}
        width = shape.token_width
        sliced = math.ceil(width / QUERIES)
        bound = 1 / math.sqrt(width)
        self.queries = nn.Parameter(0.02 * torch.randn(QUERIES, width))
        self.values = nn.Parameter(torch.empty(QUERIES, width, sliced).uniform_(-bound, bound))
        self.norm = nn.BatchNorm1d(QUERIES * sliced, affine=False)
        self.classifier = zero_classifier(QUERIES * sliced, classes)

    def forward(self, features: Features) -> Tensor:
        tokens = features.tokens
        scores = tokens @ (self.queries.T / math.sqrt(tokens.shape[2]))
        pooled = scores.transpose(1, 2).softmax(2) @ tokens  # [batch, queries, width]
        slices = (pooled.transpose(0, 1) @ self.values).transpose(0, 1)
        return self.classifier(self.norm(slices.flatten(1).float()))
