"""The size of a backbone's input, and the grids of tokens that come from it."""

import math
import re
from collections.abc import Callable
from typing import Any

from mpcache.errors import MpcacheError

MAX_SIDE = 4096

Size = int | tuple[int, int]  # the side of a square, or height and width
Grid = tuple[int, int]  # rows and columns


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def size_of(height: int, width: int) -> Size:
    """A square is one number, as it is in files of format version 1."""
    return height if height == width else (height, width)


def resized(size: Size, change: Callable[[int], int]) -> Size:
    return size_of(*map(change, sides(size)))


def size_text(size: Size) -> str:
    return str(size) if isinstance(size, int) else "{}x{}".format(*size)


def read_size(value: Any) -> Size:
    """Read a number, a height and a width, or text such as 128x384."""
    numbers = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}([xX]\d{1,9})?", value):
        numbers = list(map(int, value.lower().split("x")))
    if len(numbers) not in (1, 2) or not all(isinstance(n, int) and 0 < n <= MAX_SIDE for n in numbers):
        raise MpcacheError(
            f"--img-size takes a side such as 224, or a height and a width such as 128x384, from 1 to "
            f"{MAX_SIDE}. It cannot be {value!r}."
        )
    return size_of(numbers[0], numbers[-1])


def grid_of(tokens: int, size: Size) -> Grid | None:
    """Find the grid of this many tokens that some stride makes of the input, or None if there is none."""
    if isinstance(size, int):
        side = math.isqrt(tokens)
        return (side, side) if side * side == tokens else None
    # Networks halve their maps, so powers of two are the likeliest strides.
    strides = sorted(range(1, max(size) + 1), key=lambda stride: stride.bit_count() > 1)
    grids = ((one(size[0] / s), one(size[1] / s)) for s in strides for one in (math.floor, math.ceil))
    return next((grid for grid in grids if math.prod(grid) == tokens), None)


def required_grid(tokens: int, size: Size) -> Grid:
    if grid := grid_of(tokens, size):
        return grid
    raise MpcacheError(f"--pool and --blocks need a grid of tokens, and this backbone's {tokens} form none.")


def pooled_grid(grid: Grid, pool: int) -> Grid:
    return math.ceil(grid[0] / pool), math.ceil(grid[1] / pool)
