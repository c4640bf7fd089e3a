"""The commands that make and maintain a cache."""

import shlex
from collections.abc import Iterator

import click

from mpcache.cli import options
from mpcache.cli.options import Job, SectionedJob
from mpcache.cli.output import next_step
from mpcache.config.jobs import ExtractConfig
from mpcache.specs import Json

MAX_DAMAGED_SHOWN = 300


@click.command("extract", cls=SectionedJob, multi_gpu=True)
@click.argument("source")
@options.output(help="The cache to write: .zarr, .h5 or .hdf5.  [default: SOURCE's name, .zarr]")
@options.recipe(help="Take the backbone and the preprocessing from a recipe, as probe does.")
@click.option(
    "--like", metavar="RUN|CACHE", help="Take the backbone, the preprocessing and the blocks from this."
)
@options.from_config(ExtractConfig, [name for name in ExtractConfig.settings() if name != "max_memory"])
def extract(result: Json) -> Iterator[str]:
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
    yield (
        f"Wrote {result['cache']} in {result['seconds']:.1f} s: {result['images']:,} images "
        f"({result['extracted']:,} extracted, {result['reused']:,} reused), "
        f"{len(result['skipped']):,} skipped."
    )
    if result["unlabelled"]:
        command = shlex.join(["mpcache", "suggest", result["cache"]])
        yield f"{result['unlabelled']:,} have no label. To label some, run: {command}"
    if result["splits"]:
        yield next_step("probe", result["cache"])
    else:
        yield next_step("predict", "RUN", result["cache"])


@click.command("verify", cls=Job)
@click.argument("cache")
@click.option("--repair", is_flag=True, help="Recompute the damaged images.")
@click.option("--root", metavar="FOLDER", help="Where the images are now, if they have moved.")
@options.device()
def verify(result: Json) -> Iterator[str]:
    """Check a cache against its checksums.

    Exits with status 1 if it is damaged or incomplete.

    \b
    Examples:
      mpcache verify photos.zarr
      mpcache verify photos.zarr --repair
    """
    cache = result["cache"]
    damaged = result["damaged"]
    if not result["problems"]:
        yield f"{cache} is intact: {result['images']:,} images."
        return
    yield f"Found in {cache}:"
    yield from (f"  {problem}" for problem in result["problems"])
    yield f"This touches {len(damaged):,} of {result['images']:,} images."
    yield from (f"  {path}" for path in damaged[:MAX_DAMAGED_SHOWN])
    if len(damaged) > MAX_DAMAGED_SHOWN:
        yield "  and more; --json lists all."
    yield f"Repaired {cache}." if result["ok"] else next_step("verify", cache, "--repair")


@click.command("compact", cls=Job)
@click.argument("cache")
def compact(result: Json) -> Iterator[str]:
    """Reclaim the space of deleted and edited images.

    This rewrites the cache, so it needs free space for a copy of the images that remain.

    \b
    Examples:
      mpcache compact photos.zarr
    """
    yield (
        f"Rewrote {result['cache']}: {result['rows']:,} rows kept, {result['removed_rows']:,} removed, "
        f"{result['freed_bytes'] / 1e6:,.1f} MB freed."
    )
    yield next_step("probe", result["cache"])
