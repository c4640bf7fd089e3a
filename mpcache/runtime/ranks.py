"""The processes that torchrun started together; without a launcher, just this one."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from mpcache.errors import MpcacheError

T = TypeVar("T")
# The other ranks wait while the first hashes a whole dataset. A dead rank is noticed at once regardless.
PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    local_rank: int | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with self.together():
            dist.all_gather_object(values, value)
        return values

    def require_same(self, value: str, what: str) -> None:
        if len(set(self.gather(value))) > 1:
            raise MpcacheError(f"The ranks loaded different {what}. Give every rank the same ones.")

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and gather the results. One rank's refusal is raised on all."""
        outcome: T | MpcacheError
        try:
            outcome = work()
        except MpcacheError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, MpcacheError):
                raise result
            results.append(result)
        return results

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank alone, and give every rank its result."""
        results: list[Any] = self.each(lambda: work() if self.is_first else None)
        return results[0]

    @contextmanager
    def entered_on_first(self, context: AbstractContextManager[object]) -> Iterator[None]:
        """Only the first rank holds the context, such as a lock, but its refusal is raised on all."""
        with ExitStack() as stack:

            def enter() -> None:
                stack.enter_context(context)

            self.on_first(enter)
            yield

    def share(self, count: int, whole: bool = False) -> np.ndarray:
        """Return this rank's consecutive part of `count` positions. Parts are not padded to equal size."""
        return np.arange(count) if whole else np.array_split(np.arange(count), self.count)[self.rank]

    def joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """Concatenate all ranks' parts in order, and give every rank the result."""
        every = [part for of_rank in self.gather(parts) for part in of_rank]
        return every[0] if len(every) == 1 else np.concatenate(every)

    @torch.no_grad()
    def copy_from_first(self, tensors: list[Tensor]) -> None:
        if self.count == 1:
            return
        for tensor in tensors:
            on_host = tensor.cpu().contiguous()
            with self.together():
                dist.broadcast(on_host, 0)
            tensor.copy_(on_host)

    def data_parallel(self, model: nn.Module, device: torch.device) -> Any:
        """Wrap the model so that its backward pass averages the gradients over the ranks."""
        if self.count == 1:
            return model
        with self.together():
            group = _nccl_group(dist.group.WORLD) if device.type == "cuda" else None
            return nn.parallel.DistributedDataParallel(model, process_group=group)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wrap work that waits for the other ranks. A failed exchange is reported as a rank that stopped."""
        try:
            yield
        except RuntimeError as error:
            # Gloo raises a plain RuntimeError that names its source file. Any other is this rank's own.
            if not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            raise MpcacheError(f"Another rank stopped. Run the same command again. ({error})") from None

    def machines(self) -> int:
        # Containers on several machines may share a host name, so the launcher's node number counts too.
        return len(set(self.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))))


@lru_cache(maxsize=1)
def _nccl_group(world: object) -> Any:
    """Create one NCCL group for all the trainings of a job, since each group holds GPU memory."""
    return dist.new_group(backend="nccl")


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def launched_ranks() -> Iterator[Ranks]:
    if not is_launched():
        yield Ranks()
        return
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", 0)))
    finally:
        if ours:
            dist.destroy_process_group()
