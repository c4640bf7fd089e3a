"""Printing. Results go to stdout and all else to stderr; users' text never acts on the terminal."""

import json
import logging
import os
import shlex
import unicodedata
from collections.abc import Callable, Iterable, Iterator

import click

from mpcache.figures import TITLES, figure_text
from mpcache.specs import Json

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


def model_name(result: Json) -> str:
    return f"{result['head']} with {result['tuning']}" if result["tuning"] else result["head"]


def metrics_table(metrics: Json) -> Iterator[str]:
    names = [name for name in TITLES if any(name in figures for figures in metrics.values())]
    if metrics:
        yield "split" + "".join(f"{TITLES[name]:>10}" for name in names)
    for split, figures in metrics.items():
        yield f"{split:<5}" + "".join(f"{figure_text(name, figures.get(name)):>10}" for name in names)
