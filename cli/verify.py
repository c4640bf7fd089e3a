from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import next_step, show
from mpcache.specs import Json

IMAGES_NAMED = 300


@click.command("verify")
@click.argument("cache")
@click.option("--repair", is_flag=True, help="Recompute the damaged images.")
@click.option("--root", metavar="FOLDER", help="Where the images are now, if they have moved.")
@options.device()
@options.as_json
@click.pass_context
def command(ctx: click.Context, as_json: bool, **arguments: Any) -> None:
    """Check a cache against its checksums.

    Exits with status 1 if it is damaged or incomplete.

    \b
    Examples:
      mpcache verify photos.zarr
      mpcache verify photos.zarr --repair
    """
    result = mpcache.verify(**arguments)
    show(result, as_json, describe)
    ctx.exit(0 if result["ok"] else 1)


def describe(result: Json) -> Iterator[str]:
    cache, damaged = result["cache"], result["damaged"]
    if not result["problems"]:
        yield f"{cache} is intact: {result['images']:,} images."
        return
    yield f"Found in {cache}:"
    yield from (f"  {problem}" for problem in result["problems"])
    yield f"This touches {len(damaged):,} of {result['images']:,} images."
    yield from (f"  {path}" for path in damaged[:IMAGES_NAMED])
    if len(damaged) > IMAGES_NAMED:
        yield "  and more; --json lists all."
    yield f"Repaired {cache}." if result["ok"] else next_step("verify", cache, "--repair")
