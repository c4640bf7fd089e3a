"""Stopping work that will not finish in time. Every long loop reports its progress, and is checked there."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
