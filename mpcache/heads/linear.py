"""The linear probe: multinomial logistic regression on the summary vector, solved to convergence.

It minimises the summed cross-entropy plus penalty/2 times the squared weights (scikit-learn's C is
1/penalty). Penalties are tried from strong to weak, each from the last solution, until validation stops
improving. For other targets, the loss is that of their task.
"""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.features import Features, Labelled
from mpcache.heads.head import Examples, SolvedHead
from mpcache.heads.layers import standardiser, zero_classifier
from mpcache.heads.objectives import Objective
from mpcache.metrics.linalg import eigh
from mpcache.runtime.progress import progress
from mpcache.specs import TASK_NAMES, FeatureShape, Json

HISTORY = 8
MAX_STEPS = 1000
MAX_HALVINGS = 20
TOLERANCE = 1e-5  # of the decrease still expected, relative to the loss
SUFFICIENT_DECREASE = 1e-4
# Times the features' mean variance, so that the search does not depend on their scale.
PENALTIES = (1000, 100, 30, 10, 3, 1, 0.3, 0.1, 0.01)
PATIENCE = 2
PENALTY_WITHOUT_VALIDATION = 10
LOGITS_AT_A_TIME = 2**24
LOGITS_ON_A_CPU = 2**20  # so that a part stays in its caches
NEGLIGIBLE = 1e-17  # smaller errors would give subnormal products, which are very slow


def minimise(objective: Callable[[Tensor], tuple[float, Tensor]], start: Tensor, scaling: Tensor) -> Tensor:
    """Minimise a loss-and-gradient function. `scaling` estimates the inverse Hessian's diagonal."""
    point = start
    loss, gradient = objective(point)
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=HISTORY)
    for _ in range(MAX_STEPS):
        direction = _inverse_hessian_times(gradient, history, scaling)
        expected = _dot(gradient, direction)
        if not expected > TOLERANCE * loss:
            break
        for halvings in range(MAX_HALVINGS):
            move = direction * -(0.5**halvings)
            new_loss, new_gradient = objective(point + move)
            if new_loss <= loss - SUFFICIENT_DECREASE * 0.5**halvings * expected:
                break
        else:
            break  # no lower loss can be resolved in float32
        change = new_gradient - gradient
        curvature = _dot(move, change)
        if curvature > 0:
            history.append((move, change, curvature))
        point = point + move
        loss = new_loss
        gradient = new_gradient
    return point


def _inverse_hessian_times(
    gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]], scaling: Tensor
) -> Tensor:
    result = gradient.clone()
    alphas = []
    for move, change, curvature in reversed(history):
        alphas.append(_dot(move, result) / curvature)
        result.sub_(change, alpha=alphas[-1])
    result *= scaling
    if history:
        _, change, curvature = history[-1]
        result *= curvature / _dot(change, change * scaling)
    for (move, change, curvature), alpha in zip(history, reversed(alphas), strict=True):
        result.add_(move, alpha=alpha - _dot(change, result) / curvature)
    return result


def _dot(a: Tensor, b: Tensor) -> float:
    return torch.dot(a.flatten(), b.flatten()).item()


class LinearProbe(SolvedHead):
    reads_tokens = False
    is_trainable = True
    tasks = TASK_NAMES

    def __init__(self, shape: FeatureShape, classes: int, *, batch_norm: bool = False) -> None:
        super().__init__()
        self.options = {"batch_norm": batch_norm}
        self.norm = standardiser(shape.summary_width, batch_norm)
        self.classifier = zero_classifier(shape.summary_width, classes)

    def forward(self, features: Features) -> Tensor:
        return self.classifier(self.norm(features.summary))

    @torch.no_grad()
    def solve(self, train: Examples, validation: Examples | None, objective: Objective, chosen: Json) -> Json:
        problem = _Regression(train.summaries(views=True), objective)
        held_out = validation.summaries() if validation else None
        tried: list[tuple[float, float, Tensor, Tensor]] = []
        with progress("Solving linear", None, "passes over the images") as advance:
            for relative in PENALTIES if held_out else (PENALTY_WITHOUT_VALIDATION,):
                penalty = chosen.get("penalty", relative * problem.mean_variance)
                weight, bias = problem.solve(penalty, advance)
                loss = 0.0
                if held_out:
                    outputs = F.linear(held_out.summary, weight, bias)
                    loss = objective.calibrate(outputs, held_out.targets).loss
                tried.append((loss, penalty, weight, bias))
                if len(tried) - 1 - np.argmin([entry[0] for entry in tried]) >= PATIENCE:
                    break
        _, penalty, weight, bias = min(tried, key=lambda entry: entry[0])
        self.classifier.load_state_dict({"weight": weight, "bias": bias})
        return {"penalty": penalty}


class _Regression:
    """Solves the probe in the features' principal axes, where scaling each axis preconditions well."""

    def __init__(self, train: Labelled, objective: Objective) -> None:
        self.targets = train.targets
        self.objective = objective
        classes = objective.outputs
        self.mean = train.summary.mean(0)
        images, width = train.summary.shape
        logits = min(LOGITS_AT_A_TIME, LOGITS_ON_A_CPU) if train.summary.is_cpu else LOGITS_AT_A_TIME
        self.rows_at_a_time = max(1, logits // max(classes, width))
        parts = train.summary.split(self.rows_at_a_time)
        scatter = sum(((part - self.mean).T @ (part - self.mean)).cpu().double() for part in parts)
        spreads, axes = eigh(torch.as_tensor(scatter))
        kept = min(images, width)  # the solution lies in the span of the images
        self.axes = axes[:, -kept:].to(self.mean.dtype).to(self.mean.device)
        self.mean_variance = float(spreads.sum()) / (images * width) or 1.0
        # The last input is a constant, whose weights are the unpenalised biases.
        self.inputs = [F.pad((part - self.mean) @ self.axes, (0, 1), value=1.0) for part in parts]
        self.spreads = F.pad(spreads[-kept:].clamp_min(0).float(), (0, 1), value=images).to(self.mean.device)
        self.solution = self.mean.new_zeros(kept + 1, classes)

    def solve(self, penalty: float, advance: Callable[[int], None]) -> tuple[Tensor, Tensor]:
        penalties = F.pad(torch.full_like(self.spreads[1:], penalty), (0, 1)).unsqueeze(1)
        targets = self.targets.split(self.rows_at_a_time)

        def loss_and_gradient(weights: Tensor) -> tuple[float, Tensor]:
            gradient = penalties * weights
            loss = (gradient * weights).sum() / 2
            for inputs, wanted in zip(self.inputs, targets, strict=True):
                outputs = (inputs @ weights).requires_grad_()
                with torch.enable_grad():
                    summed = self.objective.losses(outputs, wanted).sum()
                [errors] = torch.autograd.grad(summed, outputs)
                loss += summed
                gradient.addmm_(inputs.T, F.hardshrink(errors, NEGLIGIBLE))
            advance(1)
            return loss.item(), gradient

        curvature = max(1e-8, self.objective.curvature(self.inputs[0] @ self.solution))
        scaling = 1 / (curvature * self.spreads.unsqueeze(1) + penalties)
        self.solution = minimise(loss_and_gradient, self.solution, scaling)
        weight = (self.axes @ self.solution[:-1]).T
        return weight, self.solution[-1] - weight @ self.mean
