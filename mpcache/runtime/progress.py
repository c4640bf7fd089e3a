"""Messages and progress, which are silent until the `mpcache` logger is set up, and time limits."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

SECONDS_BETWEEN_LINES = 10
SECONDS_TO_MEASURE_SPEED = 4
SURE_FRACTION = 0.7  # work stops early once its speed shows that even this much of the rest would not fit
log = logging.getLogger("mpcache")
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


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop this thread's messages, for work that is only a trial."""
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_of_another_thread)


@contextmanager
def progress(title: str, total: int | None, unit: str = "images") -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished work. A terminal gets a bar; a log gets a line now and then.

    `total` is None where the amount of work is not known beforehand. Under a time limit, counting raises
    OutOfTimeError if the work will not finish.
    """
    started = reported = time.monotonic()
    done = 0
    first_report: tuple[float, int] | None = None  # speed is measured from here, after any set-up

    def count(finished: int) -> None:
        nonlocal done, first_report
        done += finished
        first_report = first_report or (time.monotonic(), done)
        since, done_then = first_report
        spent = time.monotonic() - since
        if total and spent > SECONDS_TO_MEASURE_SPEED and done > done_then:
            require_time(SURE_FRACTION * spent * (total - done) / (done - done_then))
        require_time()

    def status() -> str:
        elapsed = time.monotonic() - started
        if total is None:
            return f"{done:,} {unit}, {timedelta(seconds=round(elapsed))} so far"
        speed = done / max(elapsed, 1e-9)
        left = timedelta(seconds=round((total - done) / speed)) if done else "?"
        return f"{done:,}/{total:,} {unit}, {speed:,.1f}/s, {left} left"

    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        columns = (title, BarColumn(), "{task.description}")
        console = Console(stderr=True, soft_wrap=True)  # a long path stays on one line
        with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task("", total=total)

            def advance_bar(finished: int) -> None:
                count(finished)
                bar.update(task, completed=done, description=status())

            yield advance_bar
        return

    def advance_log(finished: int) -> None:
        nonlocal reported
        count(finished)
        if time.monotonic() - reported >= SECONDS_BETWEEN_LINES:
            reported = time.monotonic()
            log.info("%s: %s", title, status())

    yield advance_log
