"""The process and its host: memory, cores, Ctrl-C and global settings."""

import ctypes
import os
import platform
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
KEPT_BYTES = 256 * 2**20
LARGEST_KEPT_BLOCK = 32 * 2**20  # glibc's maximum


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for the life of the process. By default it returns large tensors to the
    system after each step and faults their pages in again, which can double a step's time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)


def usable_cores() -> int:
    """Count the cores within the process's affinity and its container's quota, and share them among ranks."""
    import joblib  # here, since the decoding processes never need it, and start sooner without

    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Delay Ctrl-C until the block ends."""
    # Only the main thread is interrupted, and a handler that Python did not install cannot be put back.
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


def shared_between_threads(
    settings: Callable[[], AbstractContextManager[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """Share process-wide settings: the first thread to enter sets them, the last to leave restores them."""
    lock = threading.Lock()
    stack = ExitStack()
    users = 0

    @wraps(settings)
    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                stack.enter_context(settings())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    stack.close()

    return shared


@contextmanager
def attributes_set(owner: object, **values: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
