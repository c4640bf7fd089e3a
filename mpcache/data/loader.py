"""Batches of pixels, decoded ahead of their use by worker processes."""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from itertools import chain, islice
from multiprocessing import resource_tracker
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from PIL import Image

from mpcache.data.dataset import Dataset
from mpcache.data.formats import UnreadableImageError, pillow_settings
from mpcache.data.geometry import augment, fit
from mpcache.data.intensity import UsedRange, widest
from mpcache.data.samples import SampleReader, WrongSettingsError
from mpcache.errors import MpcacheError
from mpcache.interrupts import ctrl_c_deferred
from mpcache.specs import Preprocessing

try:
    import loky
except ImportError:  # the GPU check runs where nothing can be installed; images are then decoded in-process
    loky = None

BATCHES_WORTH_WORKERS = 3
MAX_WORKERS = 32
SAMPLES = 8

Augment = Callable[[Image.Image, Preprocessing, int], np.ndarray]  # the last argument is a seed


class Request(NamedTuple):
    path: str
    content: bytes = b""  # if given, the file must still have this hash
    view: int = 0  # 0 is the plain image; others are augmented


class Loaded(NamedTuple):
    pixels: np.ndarray  # uint8 [readable images, height, width, 3]
    failures: dict[int, str]  # position among the requests → reason
    used_range: UsedRange | None


class Loader(NamedTuple):
    reader: SampleReader
    preprocessing: Preprocessing
    view_seed: int = 0
    augment: Augment = augment
    rule_is_fixed: bool = False  # True for a trained model: images that need other settings are skipped

    def load(self, requests: Sequence[Request]) -> Loaded:
        side = self.preprocessing.crop
        pixels = np.empty((len(requests), side, side, 3), np.uint8)
        failures: dict[int, str] = {}
        ranges = []
        for position, request in enumerate(requests):
            try:
                with pillow_settings():
                    pixels[position - len(failures)], used_range = self._load_one(request)
                ranges.append(used_range)
            except UnreadableImageError as error:
                failures[position] = str(error).rstrip(".")
            except WrongSettingsError as error:
                if not self.rule_is_fixed:
                    raise
                failures[position] = error.reason.rstrip(".")
        return Loaded(pixels[: len(requests) - len(failures)], failures, widest(ranges))

    def _load_one(self, request: Request) -> tuple[np.ndarray, UsedRange | None]:
        image, used_range = self.reader.decode(request.path, self.preprocessing, request.content)
        if request.view == 0:
            return fit(image, self.preprocessing), used_range
        seed = xxhash.xxh3_64_intdigest(request.content + request.view.to_bytes(4), self.view_seed)
        return self.augment(image, self.preprocessing, seed), used_range


class Decoders:
    """A pool of decoding processes, started once there is enough work and kept until the block ends."""

    def __init__(self, count: int | None, accelerated: bool) -> None:
        self.count = default_workers(accelerated) if count is None or loky is None else count
        self._pool: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if self._pool:
            self._pool.shutdown(wait=True, kill_workers=error_type is not None)

    def load_ahead(self, loader: Loader, batches: Iterable[Sequence[Request]]) -> Iterator[Loaded]:
        """Yield the decoded batches in order, while the workers decode the next ones."""
        batches = iter(batches)
        first = list(islice(batches, BATCHES_WORTH_WORKERS))
        if self.count == 0 or (len(first) < BATCHES_WORTH_WORKERS and not self._pool):
            yield from map(loader.load, chain(first, batches))
            return
        waiting: deque[Future[Loaded]] = deque()
        try:
            pool = self._pool or self._start()
            for requests in chain(first, batches):
                waiting.append(pool.submit(loader.load, requests))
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
        self._pool = loky.ProcessPoolExecutor(self.count, initializer=_follow_parent, initargs=(os.getpid(),))
        with _ctrl_c_blocked_in_new_processes():
            self._pool.submit(int)  # the first task starts them all
        return self._pool


def sample_images(dataset: Dataset, preprocessing: Preprocessing) -> np.ndarray:
    """Load a few sample images. Taking the lowest hashes mixes the classes and survives renaming."""
    ranked = sorted({item.content: item.path for item in dataset.items}.items())[: 4 * SAMPLES]
    loader = Loader(dataset.reader, preprocessing)
    pixels = loader.load([]).pixels
    for content, path in ranked:
        if len(pixels) < SAMPLES:
            pixels = np.concatenate([pixels, loader.load([Request(path, content)]).pixels])
    return pixels


def default_workers(accelerated: bool) -> int:
    """Choose the number of decoders. A GPU needs nearly every core to feed it; a CPU backbone needs them."""
    if loky is None:
        return 0
    cores = max(1, loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return min(MAX_WORKERS, max(1, cores - 1 if accelerated else cores // 4))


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


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if os.name != "nt":  # on Windows, a launcher may stand between parent and worker
        threading.Thread(target=watch, daemon=True).start()
