"""Help in sections, for a command with many options."""

from typing import Any

import click

from mpcache.cli.options import Decorator, together


class SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections.setdefault(vars(parameter).get("section", "Options"), []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def section(title: str, *options: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        first = len(vars(function).get("__click_params__", ()))
        for parameter in together(*options)(function).__click_params__[first:]:
            parameter.section = title
        return function

    return decorate
