from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import export_onnx, extract, options, probe
from mpcache.cli.output import next_step, show
from mpcache.specs import Json


@click.command("demo")
@click.option(
    "-o", "--output", metavar="PATH", default="mpcache-demo", show_default=True, help="The folder to work in."
)
@options.device()
@options.force
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Run all three steps on handwritten digits.

    It downloads the default backbone (88 MB) once.

    \b
    Examples:
      mpcache demo
    """
    show(mpcache.demo(**arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    for step, module in {"extract": extract, "probe": probe, "export_onnx": export_onnx}.items():
        *lines, _own_next_step = module.describe(result[step])
        yield from lines
    yield next_step("predict", result["export_onnx"]["model"], f"{result['source']}/test/7")
