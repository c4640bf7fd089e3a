"""The square root of XᵀX by Newton-Schulz steps, which need only matrix products."""

import torch
from torch import Tensor

STEPS = 5
SMALLEST_TRACE = 1e-12


def unit_root(tokens: Tensor, steps: int = STEPS) -> tuple[Tensor, Tensor]:
    """For X [batch, tokens, width]: the root of XᵀX divided by its trace, and that trace [batch, 1, 1]."""
    trace = tokens.square().sum((1, 2), keepdim=True).clamp_min(SMALLEST_TRACE)
    tokens = tokens / trace.sqrt()
    # Each step's result is a polynomial, and XᵀX p(XᵀX) = Xᵀ p(XXᵀ) X: the smaller matrix will do.
    is_wide = tokens.shape[1] < tokens.shape[2]
    root = tokens @ tokens.transpose(1, 2) if is_wide else tokens.transpose(1, 2) @ tokens
    three_halves = 1.5 * torch.eye(root.shape[1], device=root.device, dtype=root.dtype)
    inverse = factor = three_halves - 0.5 * root
    for step in range(1, steps):
        root = root @ factor
        factor = torch.baddbmm(three_halves, inverse, root, alpha=-0.5)
        if is_wide or step < steps - 1:
            inverse = factor @ inverse
    return (tokens.transpose(1, 2) @ (inverse @ tokens) if is_wide else root @ factor), trace
