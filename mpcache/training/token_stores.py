"""Where cached tokens are kept during training: mapped in memory, held on a GPU, or streamed from disk.

A store is asked for a sequence of windows, each a list of rows. For each it gives a function that
gathers a slice of that list, as stored, on the device. Its `window_rows`, if any, limits their length.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from mpcache.cache.reader import Cache
from mpcache.runtime.devices import upload
from mpcache.runtime.progress import log
from mpcache.runtime.ranks import Ranks

CGROUPS = Path("/sys/fs/cgroup")
FRACTION_FOR_TOKENS = 0.75
GPU_RESERVE = 0.4  # of its memory, for the activations of a tuning
MAX_WINDOW_BYTES = 256 * 2**20
READ_BYTES = 2**20  # reads of this size run at nearly a disk's sequential rate
READERS = 4
Stored = dict[str, Tensor]  # by the name of the cache's array
Gather = Callable[[slice, str, Tensor | None], Tensor]  # of that array; the last argument picks tokens


def token_budget(device: torch.device) -> int:
    if device.type != "cuda":
        return int(free_host_memory() * FRACTION_FOR_TOKENS)
    # The driver counts PyTorch's cached blocks as used.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, total = torch.cuda.mem_get_info(device)
    free += cached
    for_streaming = min(3 * MAX_WINDOW_BYTES, free / 4)
    # The reserve is a part of the whole card, so that it does not shrink with each split that is loaded.
    return int(max(free - GPU_RESERVE * total, for_streaming))


def free_host_memory() -> int:
    """Return the free memory within the limits of a container or cluster job, which psutil ignores."""
    memory = psutil.Process().memory_info()
    used = memory.rss - getattr(memory, "shared", 0)
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in _cgroup_limits())]))


def _cgroup_limits() -> list[int]:
    membership = Path("/proc/self/cgroup")
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2, version 1
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            path = Path(group.lstrip("/"))
            files = [CGROUPS / controllers / level / name for level in (path, *path.parents)]
            texts = [file.read_text().strip() for file in files if file.exists()]
            limits += [int(text) for text in texts if text.isdigit()]
    return limits


def token_store(
    cache: Cache,
    arrays: list[str],
    rows: np.ndarray,
    device: torch.device,
    ranks: Ranks,
    max_bytes: int | None,
) -> "Mapped | Resident | Streamed":
    """Choose the fastest store that fits in memory. `rows` are all the rows that it will be asked for."""
    rows = np.unique(rows)
    budget = token_budget(device) if max_bytes is None else min(token_budget(device), max_bytes)
    # Store and window size decide the shuffle, so ranks must agree on them, and runs should.
    budget = min(ranks.gather(budget))
    room = min(MAX_WINDOW_BYTES, budget // 3, *ranks.gather(free_host_memory() // 4))
    window_bytes = 2 ** max(0, room.bit_length() - 1)
    if len(rows) * cache.layout.bytes_with(arrays) > budget:
        log.info("The tokens of %s rows do not fit in memory, and are streamed from disk.", f"{len(rows):,}")
        return Streamed(cache, arrays, device, window_bytes)
    if device.type == "cuda":
        return Resident(cache, arrays, rows, device, window_bytes)
    if not all(ranks.gather(cache.can_map(len(arrays), rows))):
        return Streamed(cache, arrays, device, window_bytes)
    return Mapped(cache, device)


class Mapped:
    """Copies only the tokens that a step uses, straight from the page cache."""

    window_rows: int | None = None

    def __init__(self, cache: Cache, device: torch.device) -> None:
        self.cache = cache
        self.device = device

    def open(self, windows: Iterable[np.ndarray]) -> Iterator[Gather]:
        return (partial(self._gather, rows) for rows in windows)

    def _gather(self, rows: np.ndarray, batch: slice, name: str, picks: Tensor | None) -> Tensor:
        chosen = None if picks is None else picks.cpu().numpy()
        return torch.from_numpy(self.cache.gather(name, rows[batch], chosen)).to(self.device)


class Resident:
    """Uploads all tokens to the GPU once, and gathers batches there."""

    window_rows: int | None = None

    def __init__(
        self, cache: Cache, arrays: list[str], rows: np.ndarray, device: torch.device, window_bytes: int
    ) -> None:
        self.rows = rows
        self.device = device
        self.stored = {name: _allocate(cache, name, len(rows), device) for name in arrays}
        source = Streamed(cache, arrays, device, window_bytes)
        starts = range(0, len(rows), source.window_rows)
        windows = (rows[start : start + source.window_rows] for start in starts)
        for start, gather in zip(starts, source.open(windows), strict=True):
            for name in arrays:
                self.stored[name][start : start + source.window_rows] = gather(slice(None), name, None)

    def open(self, windows: Iterable[np.ndarray]) -> Iterator[Gather]:
        for rows in windows:
            yield partial(_gather, self.stored, upload(np.searchsorted(self.rows, rows), self.device))


class Streamed:
    """Reads the next window from disk while this one trains, and on CUDA uploads it on a second stream."""

    def __init__(self, cache: Cache, arrays: list[str], device: torch.device, window_bytes: int) -> None:
        self.cache = cache
        self.arrays = arrays
        self.device = device
        self.window_rows = max(1, window_bytes // cache.layout.bytes_with(arrays))
        # Streams of one priority come from a pool of 32, in turn. A higher priority keeps this one apart
        # from those on which steps are captured as graphs, which would record the copies.
        self._copies = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._buffers: deque[Stored] = deque([{}, {}])  # one is read into while the other is in use

    def open(self, windows: Iterable[np.ndarray]) -> Iterator[Gather]:
        with ThreadPoolExecutor(READERS) as readers, ThreadPoolExecutor(1) as ahead:
            coming: Future[tuple[Stored, Tensor]] | None = None
            for rows in windows:
                current = coming
                coming = ahead.submit(self._load, rows, readers)
                if current:
                    yield self._hand_over(*current.result())
            if coming:
                yield self._hand_over(*coming.result())

    def _load(self, rows: np.ndarray, readers: ThreadPoolExecutor) -> tuple[Stored, Tensor]:
        if self._copies is not None:
            torch.cuda.set_device(self._copies.device)  # a new thread starts on the first GPU
        distinct, positions = np.unique(rows, return_inverse=True)
        stored = self._next_buffer(len(distinct))
        step = -(-len(distinct) // READERS)
        reads = [
            readers.submit(self.cache.read_into, name, distinct[i : i + step], values.numpy()[i : i + step])
            for name, values in stored.items()
            for i in range(0, len(distinct), step)
        ]
        for read in reads:
            read.result()
        if self._copies is None:
            return {n: values.to(self.device) for n, values in stored.items()}, upload(positions, self.device)
        with torch.cuda.stream(self._copies):
            on_device = {name: values.to(self.device, non_blocking=True) for name, values in stored.items()}
            where = upload(positions, self.device)
        self._copies.synchronize()  # this thread waits; the training thread does not
        return on_device, where

    def _next_buffer(self, rows: int) -> Stored:
        """Return the idle buffer. Reusing it is cheaper, as touching fresh memory costs more than a read."""
        self._buffers.rotate()
        buffer = self._buffers[0]
        pinned = self._copies is not None
        for name in self.arrays:
            if len(buffer.get(name, ())) < rows:
                buffer[name] = _allocate(self.cache, name, rows, torch.device("cpu"), pinned)
        return {name: values[:rows] for name, values in buffer.items()}

    def _hand_over(self, stored: Stored, positions: Tensor) -> Gather:
        if self._copies is not None:
            for values in (*stored.values(), positions):
                values.record_stream(torch.cuda.current_stream(self.device))
        return partial(_gather, stored, positions)


def _allocate(cache: Cache, name: str, rows: int, device: torch.device, pinned: bool = False) -> Tensor:
    array = cache.layout.features[name]
    return torch.empty(
        rows, *array.shape, dtype=getattr(torch, array.dtype.name), device=device, pin_memory=pinned
    )


def _gather(stored: Stored, positions: Tensor, batch: slice, name: str, picks: Tensor | None) -> Tensor:
    values = stored[name]
    if picks is None:
        return values.index_select(0, positions[batch])
    flat = torch.add(picks, positions[batch].unsqueeze(1), alpha=values.shape[1]).flatten()
    return values.flatten(0, 1).index_select(0, flat).unflatten(0, picks.shape)
