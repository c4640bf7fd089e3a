"""docs/commands.md, made from the commands' own help. `make docs` writes it, and a test keeps it current."""

import click

from mpcache.cli.main import main
from mpcache.cli.options import SHOWS_ALL

INTRODUCTION = """\
# Commands and options

This page lists every command with every option, as `mpcache COMMAND --help` prints them (for `probe`,
`--help-all`). `make docs` generates the page; do not edit it.
"""


def reference_page() -> str:
    parts, group = [INTRODUCTION], click.Context(main, info_name="mpcache", **main.context_settings)
    for name, command in main.commands.items():
        context = click.Context(command, group, info_name=name, terminal_width=110)
        context.meta[SHOWS_ALL] = True
        parts.append(f"## {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(reference_page(), end="")
