"""Stopping work that will not finish in time. Every long loop reports its progress, and is checked there."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Work stops early once its rate shows that even this share of the rest would not fit.
SECONDS_FOR_A_RATE, SURE_SHARE = 4, 0.7

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTimeError(Exception):
    """The work inside `time_limit` has passed its limit, or is about to."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def require_time(seconds: float = 0.0) -> None:
    if time.monotonic() + seconds > _deadline.get():
        raise OutOfTimeError


class Pace:
    """Checks one piece of work against the limit. Its rate counts from its first report, after any set-up."""

    def __init__(self, total: int | None) -> None:
        self.total = total
        self._first: tuple[float, int] | None = None

    def check(self, done: int) -> None:
        since, done_then = self._first = self._first or (time.monotonic(), done)
        spent = time.monotonic() - since
        if self.total and spent > SECONDS_FOR_A_RATE and done > done_then:
            require_time(SURE_SHARE * spent * (self.total - done) / (done - done_then))
        require_time()
