"""Commits batches on threads of their own, while the backbone computes the next ones."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from typing import Self

import numpy as np

from mpcache.cache.row_files import RowFiles
from mpcache.cores import usable_cores

MAX_WAITING_BYTES = 256 * 2**20
MAX_WAITING_BATCHES = 8
MAX_WRITERS = 4

# Calling it waits for the features, which may still be on their way from a GPU.
Arriving = Callable[[], dict[str, np.ndarray]]


class BackgroundWriter:
    def __init__(self, row_files: RowFiles, batch_rows: int) -> None:
        self._row_files = row_files
        fitting = MAX_WAITING_BYTES // (batch_rows * row_files.catalog.layout.row_bytes)
        self._waiting: Queue[tuple[np.ndarray, Arriving] | None] = Queue(
            min(MAX_WAITING_BATCHES, max(2, fitting))
        )
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._writers = ThreadPoolExecutor(min(MAX_WRITERS, usable_cores()))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Finish storing the batches that were submitted, even on Ctrl-C."""
        self._waiting.put(None)
        self._thread.join()
        self._writers.shutdown()
        if self._error and kind is None:
            raise self._error

    def submit(self, rows: np.ndarray, features: Arriving) -> None:
        if self._error:
            raise self._error
        self._waiting.put((rows, features))

    def _work(self) -> None:
        finished = False
        while not finished:
            # All waiting batches share one fsync, so a slow disk gets larger commits.
            group = [self._waiting.get()]
            group += [self._waiting.get() for _ in range(self._waiting.qsize())]
            finished = group[-1] is None
            batches = [batch for batch in group if batch is not None]
            try:
                if batches and not self._error:
                    self._row_files.commit(
                        [(rows, arriving()) for rows, arriving in batches], self._writers.map
                    )
            except BaseException as error:
                self._error = error
