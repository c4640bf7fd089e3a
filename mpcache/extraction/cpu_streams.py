"""Computing the two halves of a batch at once, each on half of PyTorch's threads.

Threads that share one operation all wait whenever a decoder or another program takes the core of one of
them. The two halves meet only at the end of the batch.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

STREAMS = 2


@contextmanager
def cpu_streams() -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` that runs on the streams, or the plain one if the threads cannot be shared equally."""
    threads = torch.get_num_threads()
    if threads % STREAMS:
        yield map
        return
    all_started = threading.Barrier(STREAMS)  # so that each thread takes one of the calls

    def take_share(_: int) -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(threads // STREAMS)
        all_started.wait()

    with ThreadPoolExecutor(STREAMS) as pool:
        try:
            list(pool.map(take_share, range(STREAMS)))
        finally:
            all_started.abort()  # after Ctrl-C, a thread may be waiting alone
            torch.set_num_threads(threads)  # the latest count is also the one that new threads start with
        yield pool.map
