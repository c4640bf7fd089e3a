"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Any], Any]


class Numbers(click.ParamType):
    """Numbers separated by commas."""

    name = "numbers"

    def __init__(self, kind: type[int] | type[float]) -> None:
        self.kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return tuple(self.kind(part) for part in value.split(","))
        except ValueError:
            self.fail(f"{value!r} is not a list of numbers separated by commas.", param, ctx)


def together(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def output(help: str) -> Decorator:
    return click.option("-o", "--output", metavar="PATH", help=help)


def precision(default: str, choices: tuple[str, ...] = ("auto", "fp32", "bf16", "fp16")) -> Decorator:
    help = "Of the computation; auto takes a 16-bit type where the hardware is fast at it."
    return click.option(
        "--precision", type=click.Choice(choices), default=default, show_default=True, help=help
    )


def device(help: str = "auto, cpu, cuda, cuda:N or mps.") -> Decorator:
    return click.option("--device", metavar="NAME", default="auto", show_default=True, help=help)


def column(role: str) -> Decorator:
    optional = "; `none` ignores it" if role in ("split", "group") else ""
    return click.option(f"--{role}-column", metavar="NAME", help=f"A table's {role} column{optional}.")


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
force = click.option("--force", is_flag=True, help="Replace an existing output.")
strict = click.option("--strict", is_flag=True, help="Stop at an unreadable image instead of skipping it.")
label_table = together(
    click.option("--root", metavar="FOLDER", help="Where a table's paths start.  [default: its folder]"),
    click.option(
        "--label-case",
        type=click.Choice(["error", "merge", "keep"]),
        default="error",
        show_default=True,
        help="What to do with labels that differ only in letter case.",
    ),
    column("path"),
    column("label"),
    column("split"),
)
