"""Help for a command with many options: in sections, and with `--help-all` for those that few people need."""

from collections.abc import Collection
from typing import Any

import click

from mpcache.cli.options import SettingOption

SHOWS_ALL = "mpcache.shows_all_options"


def _show_all(ctx: click.Context, param: click.Parameter, is_given: bool) -> None:
    if is_given:
        ctx.meta[SHOWS_ALL] = True
        click.echo(ctx.get_help())
        ctx.exit()


help_all = click.option(
    "--help-all",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_all,
    help="Show every option and exit.",
)


class SectionedCommand(click.Command):
    """If the command has `help_all`, its `--help` shows only the `common` settings."""

    def __init__(self, *arguments: Any, common: Collection[str] = (), **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.common = common

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        is_short = any(option.name == "help_all" for option in self.params) and not ctx.meta.get(SHOWS_ALL)
        sections: dict[str, list[tuple[str, str]]] = {"Options": []}
        for option in (one for one in self.get_params(ctx) if isinstance(one, click.Option)):
            setting = option.setting if isinstance(option, SettingOption) else None
            record = option.get_help_record(ctx)
            if not record or (is_short and setting and setting.name not in self.common):
                continue
            title = setting.section if setting and not is_short else "Options"
            sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)
