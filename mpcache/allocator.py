"""Keeping freed memory in the process."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 256 * 2**20
LARGEST_KEPT_BLOCK = 32 * 2**20  # glibc's maximum


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for the life of the process. By default it returns large tensors to the
    system after each step and faults their pages in again, which can double a step's time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
