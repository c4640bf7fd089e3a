"""What the commands are made of. The options of a config's settings are made from the config."""

import json
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_origin

import click

import mpcache
from mpcache.api.keywords import TableKeywords
from mpcache.cli.output import show
from mpcache.cli.process import spread_over_gpus
from mpcache.config.inputs import PRECISIONS
from mpcache.config.jobs import ExecutionConfig
from mpcache.config.setting import Config, Setting
from mpcache.errors import flag
from mpcache.specs import Json

SHOWS_ALL = "mpcache.shows_all_options"
Decorator = Callable[[Any], Any]
METAVARS = {int: "N", float: "X", str: "NAME", Path: "PATH"}
TABLE_SETTINGS = tuple(TableKeywords.__annotations__)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
force = click.option("--force", is_flag=True, help=ExecutionConfig.settings()["force"].help)
strict = click.option("--strict", is_flag=True, help=ExecutionConfig.settings()["strict"].help)
precision = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="fp32",
    show_default=True,
    help="The number type that a run computes in.",
)
# Each command words the help of these in its own way.
output = partial(click.option, "-o", "--output", metavar="PATH")
recipe = partial(click.option, "--recipe", metavar="NAME|FILE|RUN")
min_confidence = partial(click.option, "--min-confidence", type=float, metavar="P")


class Job(click.Command):
    """A command that calls the public function of its name with its options, and prints the result.

    It is made from a function that turns that result into lines, and whose docstring is the help.
    """

    def __init__(
        self, name: str, callback: Callable[[Json], Iterable[str]], multi_gpu: bool = False, **details: Any
    ) -> None:
        super().__init__(name, **details)
        self.function = "evaluate" if name == "eval" else name.replace("-", "_")
        self.describe = callback
        self.multi_gpu = multi_gpu  # whether it takes --device cuda:all
        as_json(self)

    def invoke(self, ctx: click.Context) -> None:
        arguments = {name: value for name, value in ctx.params.items() if value is not None}
        wants_json = arguments.pop("as_json")
        if self.multi_gpu:
            arguments["device"] = spread_over_gpus(arguments.get("device") or "auto")
        result = getattr(mpcache, self.function)(**arguments)
        show(result, wants_json, self.describe)
        if not result.get("ok", True):  # verify has found damage
            ctx.exit(1)


class SectionedJob(Job):
    """The help has headings. With `common` settings, --help shows only them, and --help-all every one."""

    def __init__(self, name: str, common: Collection[str] = (), **details: Any) -> None:
        super().__init__(name, **details)
        self.common = common
        if common:
            click.help_option("--help-all", callback=_show_all, help="Show every option and exit.")(self)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        is_short = self.common and not ctx.meta.get(SHOWS_ALL)
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for option in self.get_params(ctx):
            if not isinstance(option, click.Option):
                continue
            setting = option.setting if isinstance(option, SettingOption) else None
            record = option.get_help_record(ctx)
            if not record or (is_short and setting and setting.name not in self.common):
                continue
            title = setting.section if setting and not is_short else "Options"
            sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


class SettingOption(click.Option):
    """The flag of one setting. It is None unless it is given, so that a recipe or a cache can supply it."""

    def __init__(self, declarations: list[str], setting: Setting) -> None:
        self.setting = setting
        details: Json = {"default": None, "help": _help(setting)}
        if setting.type is bool:
            details["is_flag"] = True
        elif setting.read:
            details["callback"] = lambda ctx, param, text: int(text) if text and text.isdecimal() else text
        elif setting.choices:
            details["type"] = click.Choice(list(setting.choices), case_sensitive=False)
            details["metavar"] = "|".join(setting.choices)
        elif get_origin(setting.type) is tuple:
            kind = get_args(setting.type)[0]
            details |= {"callback": partial(_numbers, kind), "metavar": f"{METAVARS[kind]}[,...]"}
        elif get_origin(setting.type) is dict:
            details |= {"callback": _json_object, "metavar": "JSON"}
        else:
            details["type"] = str if setting.type is Path else setting.type
            details["metavar"] = METAVARS[setting.type]
        if setting.name in ("label_column", "text_column"):  # they may be repeated
            details |= {"multiple": True, "callback": lambda ctx, param, names: ",".join(names) or None}
        if setting.metavar:
            details["metavar"] = setting.metavar
        super().__init__(declarations, **details)


def from_config(config: type[Config], names: Iterable[str] | None = None) -> Decorator:
    """Add an option for each of a config's settings, or for those that are named."""

    def decorate(function: Any) -> Any:
        settings = config.settings()
        for name in reversed(list(names or settings)):
            has_opposite = settings[name].type is bool and settings[name].is_negatable
            spelling = f"{flag(name)}/{flag(f'no_{name}')}" if has_opposite else flag(name)
            function = click.option(spelling, cls=SettingOption, setting=settings[name])(function)
        return function

    return decorate


def device(help: str = "Where to compute: auto, cpu, cuda, cuda:N or mps.") -> Decorator:
    return click.option("--device", metavar="NAME", default="auto", show_default=True, help=help)


def _help(setting: Setting) -> str:
    default = setting.usual or setting.default
    if isinstance(default, tuple):
        default = ",".join(map(str, default))
    if default is None or default is False or default == "":
        return setting.help
    return f"{setting.help}  [default: {'on' if default is True else default}]"


def _show_all(ctx: click.Context, param: click.Parameter, is_given: bool) -> None:
    if is_given:
        ctx.meta[SHOWS_ALL] = True
        click.echo(ctx.get_help())
        ctx.exit()


def _numbers(kind: type, ctx: click.Context, param: click.Parameter, text: str | None) -> tuple | None:
    try:
        return None if text is None else tuple(map(kind, text.split(",")))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers separated by commas.") from None


def _json_object(ctx: click.Context, param: click.Parameter, text: str | None) -> Json | None:
    try:
        return None if text is None else {**json.loads(text)}
    except (TypeError, ValueError):
        raise click.BadParameter("""it must be a JSON object, such as '{"depth": 6}'.""") from None
