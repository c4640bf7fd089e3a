"""Passing pixels from the workers through shared memory, which is much cheaper than a pipe.

The buffers are Linux's anonymous memory files. Unlike files in /dev/shm, they are not limited to a
container's 64 MB, and they vanish when the process is killed.
"""

import os
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

OWN_PROCESS = Path("/proc/self")


class Buffer(NamedTuple):
    path: Path  # by which any of this user's processes can open it
    shape: tuple[int, ...] = ()

    def filled_with(self, pixels: np.ndarray) -> Self:
        with self.path.open("r+b") as file:
            file.write(pixels.data)
        return self._replace(shape=pixels.shape)


class SharedMemory:
    """The parent's buffers. There are as many as there have been batches under way at once."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._free: list[Buffer] = []

    def lend(self) -> Buffer | None:
        """Return a buffer for a worker to fill, or None on a system that has no such files."""
        if self._free:
            return self._free.pop()
        if not (hasattr(os, "memfd_create") and OWN_PROCESS.exists()):
            return None
        self._descriptors.append(os.memfd_create("mpcache-pixels"))
        return Buffer(OWN_PROCESS.resolve() / "fd" / str(self._descriptors[-1]))

    def take(self, buffer: Buffer) -> np.ndarray:
        """Copy the pixels out of a filled buffer, which can then be lent again."""
        pixels = np.empty(buffer.shape, np.uint8)
        with buffer.path.open("rb") as file:
            file.readinto(pixels.data)
        self._free.append(buffer)
        return pixels

    def close(self) -> None:
        self._free.clear()
        while self._descriptors:
            os.close(self._descriptors.pop())
