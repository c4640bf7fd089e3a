"""Tokens as 8-bit integers with a scale each and, in a compact cache, on their principal axes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash

INT8_PEAK = 127
SMALLEST_SCALE = float(np.finfo(np.float32).tiny)
Array = Any  # PyTorch's, which reading a cache must not import, or NumPy's


class Basis(NamedTuple):
    """The principal axes of one block's tokens."""

    mean: np.ndarray  # [width]
    axes: np.ndarray  # [width, axes]: orthonormal, and the one with the largest variance first


def bases_checksum(bases: Iterable[Basis]) -> str | None:
    content = b"".join(values.tobytes() for basis in bases for values in basis)
    return xxhash.xxh3_64_hexdigest(content) if content else None


def to_integers(tokens: Array) -> tuple[Array, Array]:
    """Return a tensor's whole numbers from -127 to 127, and each token's scale."""
    tokens = tokens.float()
    scales = (tokens.abs().amax(dim=2) / INT8_PEAK).clamp_min(SMALLEST_SCALE)
    return (tokens / scales.unsqueeze(2)).round(), scales


def from_integers(integers: Array, scales: Array) -> Array:
    return integers * scales[:, :, None]
