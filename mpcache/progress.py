"""Messages and progress. Both follow the `mpcache` logger: silent until it is set to INFO."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from mpcache.deadline import Pace

log = logging.getLogger("mpcache")

SECONDS_BETWEEN_LINES = 10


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
    done, pace = 0, Pace(total)

    def count(finished: int) -> None:
        nonlocal done
        done += finished
        pace.check(done)

    def status() -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        if total is None:
            return f"{done:,} {unit}, {timedelta(seconds=round(time.monotonic() - started))} so far"
        left = timedelta(seconds=round((total - done) / rate)) if done else "?"
        return f"{done:,}/{total:,} {unit}, {rate:,.1f}/s, {left} left"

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
