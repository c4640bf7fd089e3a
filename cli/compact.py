from collections.abc import Iterator

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import next_step, show
from mpcache.specs import Json


@click.command("compact")
@click.argument("cache")
@options.as_json
def command(cache: str, as_json: bool) -> None:
    """Reclaim the space of deleted and edited images.

    This rewrites the cache, so it needs free space for a copy of the images that remain.

    \b
    Examples:
      mpcache compact photos.zarr
    """
    show(mpcache.compact(cache), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    yield (
        f"Rewrote {result['cache']}: {result['rows']:,} rows kept, {result['removed_rows']:,} removed, "
        f"{result['freed_bytes'] / 1e6:,.1f} MB freed."
    )
    yield next_step("probe", result["cache"])
