from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.help import SectionedCommand
from mpcache.cli.launch import spread_over_gpus
from mpcache.cli.output import next_step, show
from mpcache.config.jobs import ExtractConfig
from mpcache.config.setting import given_values
from mpcache.specs import Json


@click.command("extract", cls=SectionedCommand)
@click.argument("source")
@options.output("The cache to write: .zarr, .h5 or .hdf5.  [default: SOURCE's name, .zarr]")
@options.recipe("Take the backbone and the preprocessing from a recipe, as probe does.")
@click.option(
    "--like", metavar="RUN|CACHE", help="Take the backbone, the preprocessing and the blocks from this."
)
@options.settings_of(ExtractConfig, [name for name in ExtractConfig.settings() if name != "max_memory"])
@options.as_json
def command(source: str, as_json: bool, device: str | None, **arguments: Any) -> None:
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
        describe,
    )


def describe(result: Json) -> Iterator[str]:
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
