"""Printing. Results go to stdout and all else to stderr; users' text never acts on the terminal."""

import json
import logging
import os
import shlex
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import click

from mpcache.specs import Json

METRIC_TITLES = {"top1": "top-1", "top5": "top-5", "balanced_accuracy": "balanced"}
DIRECTION_CONTROLS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + printable(record.getMessage()), err=True)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def printable(text: object) -> str:
    """Control characters, and bytes of file names that are not text, are shown as escapes."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") or c in DIRECTION_CONTROLS else c
        for c in str(text)
    )


def show(result: Json, as_json: bool, describe: Callable[[Json], Iterable[str]]) -> None:
    if not is_first_rank():
        return
    if as_json:
        click.echo(json.dumps(result))
        return
    for line in describe(result):
        click.echo(printable(line))


def next_step(*words: str) -> str:
    return f"Next: mpcache {shlex.join(words)}"


def metrics_table(metrics: Json) -> Iterator[str]:
    if metrics:
        yield "split" + "".join(f"{title:>10}" for title in METRIC_TITLES.values())
    for split, figures in metrics.items():
        yield f"{split:<5}" + "".join(f"{figures[name]:>10.1%}" for name in METRIC_TITLES)
