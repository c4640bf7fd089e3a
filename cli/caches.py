"""The commands that make and maintain a cache."""

from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.options import SectionedCommand
from mpcache.cli.output import next_step, show
from mpcache.cli.process import spread_over_gpus
from mpcache.config.jobs import ExtractConfig
from mpcache.config.setting import given_values
from mpcache.specs import Json

IMAGES_NAMED = 300


@click.command("extract", cls=SectionedCommand)
@click.argument("source")
@options.output("The cache to write: .zarr, .h5 or .hdf5.  [default: SOURCE's name, .zarr]")
@options.recipe("Take the backbone and the preprocessing from a recipe, as probe does.")
@click.option(
    "--like", metavar="RUN|CACHE", help="Take the backbone, the preprocessing and the blocks from this."
)
@options.from_config(ExtractConfig, [name for name in ExtractConfig.settings() if name != "max_memory"])
@options.as_json
def extract(source: str, as_json: bool, device: str | None, **arguments: Any) -> None:
    """Run a backbone over your images once, and cache its features.

    SOURCE is a folder or a zip file with class folders or label tables, a label table (CSV, Excel, JSON
    or `path label` lines), or Parquet or tar shards. Run it again to resume, or to follow changes to the
    images: only what is new is computed, and the cache's settings need not be repeated.

    \b
    Examples:
      mpcache extract photos/
      mpcache extract photos/ --blocks 4,8
      mpcache extract labels.csv -o scans.h5 --group-column patient
      mpcache extract photos/ -o convnext.zarr --backbone convnext_tiny --dtype int8
      mpcache extract inbox/ --unlabelled --like run
    """
    show(
        mpcache.extract(source, device=spread_over_gpus(device or "auto"), **given_values(arguments)),
        as_json,
        describe_extract,
    )


def describe_extract(result: Json) -> Iterator[str]:
    yield (
        f"Wrote {result['cache']} in {result['seconds']:.1f} s: {result['images']:,} images "
        f"({result['extracted']:,} extracted, {result['reused']:,} reused), "
        f"{len(result['skipped']):,} skipped."
    )
    yield (
        next_step("probe", result["cache"])
        if result["splits"]
        else next_step("predict", "RUN", result["cache"])
    )


@click.command("verify")
@click.argument("cache")
@click.option("--repair", is_flag=True, help="Recompute the damaged images.")
@click.option("--root", metavar="FOLDER", help="Where the images are now, if they have moved.")
@options.device()
@options.as_json
@click.pass_context
def verify(ctx: click.Context, as_json: bool, **arguments: Any) -> None:
    """Check a cache against its checksums.

    Exits with status 1 if it is damaged or incomplete.

    \b
    Examples:
      mpcache verify photos.zarr
      mpcache verify photos.zarr --repair
    """
    result = mpcache.verify(**arguments)
    show(result, as_json, describe_verify)
    ctx.exit(0 if result["ok"] else 1)


def describe_verify(result: Json) -> Iterator[str]:
    cache = result["cache"]
    damaged = result["damaged"]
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


@click.command("compact")
@click.argument("cache")
@options.as_json
def compact(cache: str, as_json: bool) -> None:
    """Reclaim the space of deleted and edited images.

    This rewrites the cache, so it needs free space for a copy of the images that remain.

    \b
    Examples:
      mpcache compact photos.zarr
    """
    show(mpcache.compact(cache), as_json, describe_compact)


def describe_compact(result: Json) -> Iterator[str]:
    yield (
        f"Rewrote {result['cache']}: {result['rows']:,} rows kept, {result['removed_rows']:,} removed, "
        f"{result['freed_bytes'] / 1e6:,.1f} MB freed."
    )
    yield next_step("probe", result["cache"])
