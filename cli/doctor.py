from collections.abc import Iterator

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import next_step, show
from mpcache.specs import Json


@click.command("doctor")
@options.as_json
def command(as_json: bool) -> None:
    """Try this machine's devices and ONNX providers.

    \b
    Examples:
      mpcache doctor
    """
    show(mpcache.doctor(), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    yield ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    yield "Devices:"
    for device in result["devices"]:
        yield f"  {device['device']} ({device['name']}): --precision auto is {device['precision']}"
    yield "ONNX providers:"
    for provider, starts in result["onnx_providers"].items():
        yield f"  {provider} {'starts' if starts else 'does not start'}"
    for entry in result["problems"]:
        yield f"Problem: {entry['problem']}"
        yield f"  Remedy: {entry['remedy']}"
    yield next_step("demo")
