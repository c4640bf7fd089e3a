"""The worker processes that check and decode images, ahead of their use.

Pixels come back through shared memory, which is much cheaper than a pipe. The buffers are Linux's anonymous
memory files. Unlike files in /dev/shm, they are not limited to a container's 64 MB, and they vanish when the
process is killed.
"""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, islice
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import loky
import numpy as np

from mpcache.data.images.loader import Loaded, Loader, Request
from mpcache.data.images.samples import MemoryReader, SampleReader
from mpcache.errors import MpcacheError
from mpcache.runtime.host import ctrl_c_deferred, keep_freed_memory, usable_cores

OWN_PROCESS = Path("/proc/self")
TASKS_WORTH_WORKERS = 3
MAX_WORKERS = 32
Task = TypeVar("Task")
Result = TypeVar("Result")


class Buffer(NamedTuple):
    path: Path  # by which any of this user's processes can open it
    shape: tuple[int, ...] = ()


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


class Decoders:
    """A pool of decoding processes, started once there is enough work and kept until the block ends."""

    def __init__(self, count: int | None, accelerated: bool) -> None:
        self._count = count
        self._accelerated = accelerated
        self._pool: Any = None
        self._memory = SharedMemory()

    @cached_property
    def count(self) -> int:
        return default_workers(self._accelerated) if self._count is None else self._count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if self._pool:
            self._pool.shutdown(wait=True, kill_workers=error_type is not None)
            self._pool = None
        self._memory.close()  # only now can no worker write to it

    def load_ahead(self, loader: Loader, batches: Iterable[Sequence[Request]]) -> Iterator[Loaded]:
        """Yield the decoded batches in order, while the workers decode the next ones."""
        batches, is_worth_workers = self._peek(loader.reader, batches)
        if not is_worth_workers:
            yield from map(loader.load, batches)
            return
        tasks = ((requests, self._memory.lend()) for requests in batches)
        for loaded, buffer in self._in_workers(partial(_load_into_buffer, loader), tasks):
            yield loaded._replace(pixels=self._memory.take(buffer)) if buffer else loaded

    def map(
        self, reader: SampleReader, function: Callable[[Task], Result], tasks: Iterable[Task]
    ) -> Iterator[Result]:
        """Yield in order the results of a function that uses this reader."""
        tasks, is_worth_workers = self._peek(reader, tasks)
        return self._in_workers(function, tasks) if is_worth_workers else map(function, tasks)

    def _peek(self, reader: SampleReader, tasks: Iterable[Task]) -> tuple[Iterator[Task], bool]:
        """Return the same tasks, and whether the workers should do them."""
        tasks = iter(tasks)
        if isinstance(reader, MemoryReader):  # other processes cannot reach its images
            return tasks, False
        first = list(islice(tasks, TASKS_WORTH_WORKERS))
        is_enough = len(first) == TASKS_WORTH_WORKERS or bool(self._pool)
        return chain(first, tasks), is_enough and self.count > 0

    def _in_workers(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        waiting: deque[Future[Result]] = deque()
        try:
            pool = self._pool or self._start()
            for task in tasks:
                waiting.append(pool.submit(function, task))
                if len(waiting) > 2 * self.count:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        except BrokenExecutor:
            raise MpcacheError(
                "A process that decodes images died, most likely for lack of memory. Try fewer --workers."
            ) from None

    @ctrl_c_deferred()
    def _start(self) -> Any:
        # loky's workers are fresh interpreters that do not import the user's script: they hold no torch,
        # no CUDA state and no lock of ours, and scripts need no __main__ guard.
        self._pool = loky.ProcessPoolExecutor(self.count, initializer=_start_worker, initargs=(os.getpid(),))
        with _ctrl_c_blocked_in_new_processes():
            self._pool.submit(int)  # the first task starts them all
        return self._pool


def _load_into_buffer(
    loader: Loader, task: tuple[Sequence[Request], Buffer | None]
) -> tuple[Loaded, Buffer | None]:
    """Decode a batch. Its pixels go back through the buffer or, without one, through the pool's pipe."""
    requests, buffer = task
    loaded = loader.load(requests)
    if buffer is None:
        return loaded, None
    with buffer.path.open("r+b") as file:
        file.write(loaded.pixels.data)
    return loaded._replace(pixels=loaded.pixels[:0]), buffer._replace(shape=loaded.pixels.shape)


def default_workers(accelerated: bool) -> int:
    """Choose the number of decoders. A GPU needs nearly every core to feed it; a CPU backbone needs them."""
    cores = usable_cores()
    return min(MAX_WORKERS, cores, max(2, cores - 1 if accelerated else cores // 4))


@contextmanager
def _ctrl_c_blocked_in_new_processes() -> Iterator[None]:
    """Block Ctrl-C in new processes, even during imports, by an inherited signal mask. Windows has none."""
    if os.name == "nt":
        yield
        return
    resource_tracker.ensure_running()  # first, since its own launch unblocks Ctrl-C
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_worker(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keep_freed_memory()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if os.name != "nt":  # on Windows, a launcher may stand between parent and worker
        threading.Thread(target=watch, daemon=True).start()
