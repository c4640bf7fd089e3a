"""The linear probe: multinomial logistic regression on the summary vector, solved to convergence.

It minimises the summed cross-entropy plus penalty/2 times the squared weights (scikit-learn's C is
1/penalty). Penalties are tried from strong to weak, each from the last solution, until validation stops
improving.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpcache.features import Features
from mpcache.heads.criterion import losses_by_temperature
from mpcache.heads.head import Labelled, SolvedHead
from mpcache.heads.lbfgs import minimise
from mpcache.specs import FeatureShape, Json

# Times the features' mean variance, so that the search does not depend on their scale.
PENALTIES = (1000, 100, 30, 10, 3, 1, 0.3, 0.1, 0.01)
PATIENCE = 2
PENALTY_WITHOUT_VALIDATION = 10
LOGITS_AT_A_TIME = 2**24


class LinearProbe(SolvedHead):
    reads_tokens = False

    def __init__(self, shape: FeatureShape, classes: int) -> None:
        super().__init__()
        self.options = {}
        self.classifier = nn.Linear(shape.summary_width, classes)

    def forward(self, features: Features) -> Tensor:
        return self.classifier(features.summary)

    @torch.no_grad()
    def solve(self, train: Labelled, validation: Labelled | None) -> Json:
        problem = _Regression(train, self.classifier.out_features)
        tried: list[tuple[float, float, Tensor, Tensor]] = []
        for relative in PENALTIES if validation else (PENALTY_WITHOUT_VALIDATION,):
            penalty = relative * problem.mean_variance
            weight, bias = problem.solve(penalty)
            loss = 0.0
            if validation:
                batches = zip(*(values.split(problem.rows_at_a_time) for values in validation), strict=True)
                loss = np.sum(
                    [losses_by_temperature(F.linear(x, weight, bias), y) for x, y in batches], 0
                ).min()
            tried.append((loss, penalty, weight, bias))
            if len(tried) - 1 - np.argmin([entry[0] for entry in tried]) >= PATIENCE:
                break
        _, penalty, weight, bias = min(tried, key=lambda entry: entry[0])
        self.classifier.load_state_dict({"weight": weight, "bias": bias})
        return {"penalty": penalty}


class _Regression:
    """Works along the features' principal axes, where scaling each axis is a good preconditioner."""

    def __init__(self, train: Labelled, classes: int) -> None:
        self.labels = train.labels
        self.mean = train.summary.mean(0)
        images, width = train.summary.shape
        self.rows_at_a_time = max(1, LOGITS_AT_A_TIME // max(classes, width))
        parts = train.summary.split(self.rows_at_a_time)
        scatter = sum(((part - self.mean).T @ (part - self.mean)).cpu().double() for part in parts)
        spreads, axes = torch.linalg.eigh(scatter)
        kept = min(images, width)  # the solution lies in the span of the images
        self.axes = axes[:, -kept:].to(self.mean.dtype).to(self.mean.device)
        self.mean_variance = float(spreads.sum()) / (images * width) or 1.0
        # The last input is a constant, whose weights are the unpenalised biases.
        self.inputs = [F.pad((part - self.mean) @ self.axes, (0, 1), value=1.0) for part in parts]
        self.spreads = F.pad(spreads[-kept:].clamp_min(0).float(), (0, 1), value=images).to(self.mean.device)
        self.solution = self.mean.new_zeros(kept + 1, classes)
        self.curvature = 1 / classes  # the mean of p(1 - p), which falls as the fit grows confident

    def solve(self, penalty: float) -> tuple[Tensor, Tensor]:
        penalties = F.pad(torch.full_like(self.spreads[1:], penalty), (0, 1)).unsqueeze(1)
        labels = self.labels.unsqueeze(1).split(self.rows_at_a_time)

        def objective(weights: Tensor) -> tuple[float, Tensor]:
            gradient = penalties * weights
            loss = (gradient * weights).sum() / 2
            for inputs, wanted in zip(self.inputs, labels, strict=True):
                log_probabilities = (inputs @ weights).log_softmax(1)
                of_label = log_probabilities.gather(1, wanted)
                loss -= of_label.sum()
                # The floor keeps subnormal numbers, which are very slow, out of the product.
                errors = log_probabilities.clamp_min_(-40).exp_().scatter_(1, wanted, of_label.expm1())
                gradient.addmm_(inputs.T, errors)
            return loss.item(), gradient

        scaling = 1 / (self.curvature * self.spreads.unsqueeze(1) + penalties)
        self.solution = minimise(objective, self.solution, scaling)
        probabilities = (self.inputs[0] @ self.solution).softmax(1)
        self.curvature = max(1e-8, (probabilities * (1 - probabilities)).mean().item())
        weight = (self.axes @ self.solution[:-1]).T
        return weight, self.solution[-1] - weight @ self.mean
