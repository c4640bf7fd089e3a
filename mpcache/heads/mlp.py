"""A multi-layer perceptron on the summary, as in the VPT paper's baselines."""

from torch import Tensor, nn

from mpcache.errors import require_between
from mpcache.features import Features
from mpcache.heads.head import Head
from mpcache.heads.layers import zero_classifier
from mpcache.specs import FeatureShape

DROPOUT = 0.1
MAX_LAYERS = 32


class Perceptron(Head):
    reads_tokens = False

    def __init__(self, shape: FeatureShape, classes: int, *, layers: int = 3) -> None:
        super().__init__()
        require_between(1, MAX_LAYERS, layers=layers)
        self.options = {"layers": layers}
        width = shape.summary_width
        self.hidden = nn.Sequential()
        for _ in range(layers - 1):
            block = [nn.Linear(width, width), nn.ReLU(), nn.BatchNorm1d(width), nn.Dropout(DROPOUT)]
            self.hidden.extend(block)
        self.classifier = zero_classifier(width, classes)

    def forward(self, features: Features) -> Tensor:
        return self.classifier(self.hidden(features.summary))
