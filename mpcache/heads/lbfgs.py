"""Preconditioned L-BFGS for smooth convex losses. PyTorch's and SciPy's take no preconditioner."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

HISTORY = 8
MAX_STEPS = 1000
MAX_HALVINGS = 20
TOLERANCE = 1e-5  # of the decrease still expected, relative to the loss
SUFFICIENT_DECREASE = 1e-4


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
        if (curvature := _dot(move, change)) > 0:
            history.append((move, change, curvature))
        point, loss, gradient = point + move, new_loss, new_gradient
    return point


def _inverse_hessian_times(
    gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]], scaling: Tensor
) -> Tensor:
    result, shares = gradient.clone(), []
    for move, change, curvature in reversed(history):
        shares.append(_dot(move, result) / curvature)
        result.sub_(change, alpha=shares[-1])
    result *= scaling
    if history:
        _, change, curvature = history[-1]
        result *= curvature / _dot(change, change * scaling)
    for (move, change, curvature), share in zip(history, reversed(shares), strict=True):
        result.add_(move, alpha=share - _dot(change, result) / curvature)
    return result


def _dot(a: Tensor, b: Tensor) -> float:
    return torch.dot(a.flatten(), b.flatten()).item()
