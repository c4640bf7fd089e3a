"""Options that several commands share. Most default to None, so that a job can tell what was given."""

import json
from collections.abc import Callable
from typing import Any

import click

from mpcache.choices import DECIMAL_MARKS, LABEL_CASES, RESIZE_MODES
from mpcache.specs import DEFAULT_BACKBONE, TASKS, Json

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


def precision(default: str | None) -> Decorator:
    choices = ("auto", "fp32", "bf16", "fp16")
    help = "Of the computation; auto takes a 16-bit type where the hardware is fast at it."
    return click.option(
        "--precision",
        type=click.Choice(choices),
        default=default,
        help=f"{help}  [default: {default or 'auto'}]",
    )


def recipe(help: str) -> Decorator:
    return click.option("--recipe", metavar="NAME|FILE|RUN", help=help)


def device(help: str = "auto, cpu, cuda, cuda:N or mps.") -> Decorator:
    return click.option("--device", metavar="NAME", default="auto", show_default=True, help=help)


def column(role: str) -> Decorator:
    optional = "; `none` ignores it" if role in ("split", "group") else ""
    return click.option(f"--{role}-column", metavar="NAME", help=f"A table's {role} column{optional}.")


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
force = click.option("--force", is_flag=True, help="Replace an existing output.")
strict = click.option("--strict", is_flag=True, help="Stop at an unreadable image instead of skipping it.")
workers = click.option("--workers", type=int, help="Processes that decode images.  [default: by cores]")
val_fraction = click.option(
    "--val-fraction", type=float, help="Share carved off if there is no val split.  [default: 0.2]"
)


def switch(name: str, help: str) -> Decorator:
    """A flag that is None unless it is given."""
    return click.option(name, is_flag=True, default=None, help=help)


def label_table(root_help: str = "Where a table's paths start.  [default: its folder]") -> Decorator:
    return together(
        click.option("--root", metavar="FOLDER", help=root_help),
        click.option(
            "--label-case",
            type=click.Choice(LABEL_CASES),
            help="What to do with labels that differ only in letter case.  [default: error]",
        ),
        column("path"),
        click.option(
            "--label-column",
            metavar="NAME[,NAME...]",
            multiple=True,
            callback=lambda ctx, param, names: ",".join(names) if names else None,
            help="A table's label column; or several, of 0 and 1 (multilabel) or numbers (regression).",
        ),
        click.option(
            "--label-separator",
            metavar="TEXT",
            help="Between the labels in one cell.  [default: ; or | or ,]",
        ),
        column("split"),
    )


def _json_object(ctx: click.Context, param: click.Parameter, text: str | None) -> Json | None:
    try:
        return None if text is None else {**json.loads(text)}
    except (TypeError, ValueError):
        raise click.BadParameter("""it must be a JSON object, such as '{"depth": 6}'.""") from None


decimal_mark = click.option(
    "--decimal-mark",
    type=click.Choice(list(DECIMAL_MARKS)),
    help="The decimal mark of a regression's targets. The other mark may then lie between thousands.",
)
task = click.option(
    "--task", type=click.Choice(TASKS), help="What a table's labels are.  [default: classification]"
)

OWN = "[default: the backbone's]"
backbone = together(
    click.option(
        "--backbone",
        metavar="NAME",
        help="A timm name, or a Transformers ViT or DINOv2 on the Hub or in a folder.  "
        f"[default: {DEFAULT_BACKBONE}]",
    ),
    click.option("--weights", metavar="FILE|none", help="Load these weights; `none` for random ones."),
    click.option("--img-size", type=int, help=f"Side of the input in pixels.  {OWN}"),
    click.option("--resize-mode", type=click.Choice(RESIZE_MODES), help=f"Which side is fitted.  {OWN}"),
    click.option("--crop-pct", type=float, metavar="SHARE", help=f"Of that side, in the centre crop.  {OWN}"),
    click.option("--backbone-args", metavar="JSON", callback=_json_object, help="For timm's constructor."),
    click.option("--mean", type=Numbers(float), metavar="R,G,B", help=f"For pixels from 0 to 1.  {OWN}"),
    click.option("--std", type=Numbers(float), metavar="R,G,B", help=f"Goes with --mean.  {OWN}"),
    click.option("--bands", type=Numbers(int), metavar="R,G,B", help="One or three bands, from 1."),
    click.option(
        "--window", type=Numbers(float), metavar="LOW,HIGH", help="Black and white in 16-bit or float images."
    ),
    click.option("--pool", type=int, metavar="K", help="Average K by K tokens into one.  [default: 1]"),
)
