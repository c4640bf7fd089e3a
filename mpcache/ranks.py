"""The processes that torchrun started together; without a launcher, just this one."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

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
        with _peers_alive():
            dist.all_gather_object(values, value)
        return values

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

    def averager(self, device: torch.device) -> Callable[[list[Tensor]], list[Tensor]]:
        """A function that averages tensors over the ranks, in one message."""
        if self.count == 1:
            return lambda tensors: tensors
        group: Any = dist.new_group(backend="nccl") if device.type == "cuda" else None

        def average(tensors: list[Tensor]) -> list[Tensor]:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.count
            with _peers_alive():
                dist.all_reduce(flat, group=group)
            parts = flat.split([tensor.numel() for tensor in tensors])
            return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]

        return average

    def machines(self) -> int:
        # Containers on several machines may share a host name, so the launcher's node number counts too.
        return len(set(self.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))))


@contextmanager
def _peers_alive() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise MpcacheError(f"Another rank stopped. Run the same command again. ({error})") from None


@contextmanager
def launched_ranks() -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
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
