"""Printing. Results go to stdout and all else to stderr; users' text never acts on the terminal."""

import json
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator

import click

from mpcache.errors import shortlist
from mpcache.report.cells import table_cells
from mpcache.report.verdict import Verdict, best_facts
from mpcache.runtime.display import PLAIN_NUMBERS, TITLES, metric_text, printable, shown_metrics
from mpcache.specs import Json


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        _echo_above_bar(prefix + printable(record.getMessage()), err=True)


def _echo_above_bar(line: str, err: bool = False) -> None:
    # A progress bar replaces a terminal's streams. Unless click is given the new one, it writes into the bar.
    stream = sys.stderr if err else sys.stdout
    click.echo(line, stream if stream.isatty() else None, err=err)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def show(result: Json, as_json: bool, describe: Callable[[Json], Iterable[str]]) -> None:
    if not as_json:
        print_lines(describe(result))
    elif is_first_rank():
        click.echo(json.dumps(result))


def print_lines(lines: Iterable[str]) -> None:
    if is_first_rank():
        for line in lines:
            _echo_above_bar(printable(line))


def sample_noun(result: Json) -> str:
    return "texts" if result.get("input") == "text" else "images"


def next_step(*words: str) -> str:
    return f"Next: mpcache {shlex.join(words)}"


def aligned(table: list[list[str]], names: int = 1) -> Iterator[str]:
    """The first few columns are names, and keep to the left."""
    lines = [list(map(printable, line)) for line in table]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        yield "  ".join(f"{cell:{'<' if n < names else '>'}{width}}" for n, (cell, width) in enumerate(cells))


def comparison_table(results: Json) -> Iterator[str]:
    table = table_cells(results)
    yield from with_verdict(best_facts(results), aligned(table, table[0].index("head") + 1))
    if results["split"] == "val":
        yield "There is no test figure. These images also guided the choices, so the figures are optimistic."
    yield from changes_lines(results["changes"])


def with_verdict(facts: Json, table: Iterable[str]) -> list[str]:
    """The table, and what its figures are worth. Not beating the baseline is said first."""
    verdict = Verdict.of(facts, sample_noun(facts))
    if not verdict:
        return list(table)
    return [*table, *verdict.sentences()] if verdict.beats_baseline else [*verdict.sentences(), *table]


def changes_lines(changes: Json | None) -> Iterator[str]:
    if not changes:
        return
    yield (
        f"From {changes['old']} to {changes['new']}, {changes['better']:,} of {changes['images']:,} "
        f"{changes['split']} images got better and {changes['worse']:,} worse."
    )
    for word, sign in (("Worse", -1), ("Better", 1)):
        if names := [row["name"] for row in changes["classes"][::-sign] if sign * row["change"] > 0]:
            yield f"  {word}: {shortlist(names)}"


def metrics_table(result: Json) -> Iterator[str]:
    metrics = result.get("metrics", {})
    names = shown_metrics(metrics, result.get("baseline", {}))
    if metrics:
        yield "split" + "".join(f"{TITLES[name]:>10}" for name in names)
    for split, values in metrics.items():
        yield f"{split:<5}" + "".join(f"{metric_text(name, values.get(name)):>10}" for name in names)


def targets_table(metrics_by_target: Json | None) -> Iterator[str]:
    """A regression's metrics for each target, if it has several."""
    rows = [
        [target, split, *(metric_text(name, values[name]) for name in PLAIN_NUMBERS)]
        for split, targets in (metrics_by_target or {}).items()
        for target, values in targets.items()
        if len(targets) > 1
    ]
    if rows:
        yield from aligned([["target", "split", *(TITLES[name] for name in PLAIN_NUMBERS)], *rows], 2)
