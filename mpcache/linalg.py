"""Decompositions that also work on nearly constant features, where the fast algorithms may not converge."""

from contextlib import suppress

import torch
from torch import Tensor


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return ascending eigenvalues and their vectors. They are float64, and so on the CPU."""
    matrix = matrix.cpu().double()
    with suppress(torch.linalg.LinAlgError):
        values, vectors = torch.linalg.eigh(matrix)
        if values.isfinite().all() and vectors.isfinite().all():
            return values, vectors
    import scipy.linalg

    # Hundreds of equal eigenvalues can defeat divide and conquer. The QR algorithm is slower, but sure.
    values, vectors = scipy.linalg.eigh(matrix.numpy(), driver="ev")
    return torch.from_numpy(values), torch.from_numpy(vectors)


def principal_axes(deviations: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the largest variances of rows on the CPU, and their axes as [width, count]."""
    with suppress(torch.linalg.LinAlgError), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _, sizes, axes = torch.svd_lowrank(deviations, count, niter=1)
        if sizes.isfinite().all() and axes.isfinite().all():
            return sizes.square() / len(deviations), axes
    variances, axes = eigh(deviations.T @ deviations / len(deviations))
    return variances[-count:].clamp_min(0).to(deviations), axes[:, -count:].to(deviations)
