"""Printing. Results go to stdout and all else to stderr; users' text never acts on the terminal."""

import json
import logging
import os
import shlex
from collections.abc import Callable, Iterable, Iterator

import click

from mpcache.figures import TITLES, figure_text, printable
from mpcache.specs import Json


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + printable(record.getMessage()), err=True)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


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


def aligned(table: list[list[str]], names: int = 1) -> Iterator[str]:
    """The first few columns are names, and keep to the left."""
    lines = [list(map(printable, line)) for line in table]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        yield "  ".join(f"{cell:{'<' if n < names else '>'}{width}}" for n, (cell, width) in enumerate(cells))


def metrics_table(metrics: Json) -> Iterator[str]:
    names = [name for name in TITLES if any(name in figures for figures in metrics.values())]
    if metrics:
        yield "split" + "".join(f"{TITLES[name]:>10}" for name in names)
    for split, figures in metrics.items():
        yield f"{split:<5}" + "".join(f"{figure_text(name, figures.get(name)):>10}" for name in names)
