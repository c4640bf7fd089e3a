from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.choices import STORAGE_TYPES
from mpcache.cli import options
from mpcache.cli.launch import spread_over_gpus
from mpcache.cli.output import next_step, show
from mpcache.specs import Json


@click.command("extract")
@click.argument("source")
@options.output("The cache: .zarr, .h5 or .hdf5.  [default: SOURCE's name, .zarr]")
@options.recipe("Take the backbone and preprocessing from a recipe, as for probe.")
@options.backbone
@options.task
@options.label_table()
@options.decimal_mark
@options.column("group")
@options.val_fraction
@click.option("--seed", type=int, help="For the carved split and the views.  [default: 0]")
@click.option(
    "--dtype",
    type=click.Choice(STORAGE_TYPES),
    help="How tokens are stored.  [default: float16]",
)
@click.option(
    "--summary-only", is_flag=True, default=None, help="Store no tokens: enough for the linear head."
)
@click.option("--views", type=int, metavar="K", help="Also cache K augmented views of each training image.")
@click.option("--flip/--no-flip", default=None, help="Whether views may be mirrored.  [default: flip]")
@options.device("auto, cpu, cuda, cuda:N, cuda:all or mps.")
@options.precision("auto")
@click.option("--batch-size", type=int, help="Images in one forward pass.  [default: by device]")
@options.workers
@options.strict
@options.force
@options.as_json
def command(as_json: bool, device: str, **arguments: Any) -> None:
    """Cache a frozen backbone's features.

    SOURCE is a folder of class folders, with or without train/, val/ and test/ above them, or a label
    table (CSV, TSV, JSON Lines, or `path label` lines). Run it again to resume, or to follow changes
    to the images: only what is new is computed, and the cache's settings need not be repeated.

    \b
    Examples:
      mpcache extract photos/
      mpcache extract labels.csv -o scans.h5 --group-column patient
      mpcache extract photos/ -o convnext.zarr --backbone convnext_tiny --dtype int8
    """
    device = spread_over_gpus(device)
    show(mpcache.extract(device=device, **arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    yield (
        f"Wrote {result['cache']} in {result['seconds']:.1f} s: {result['images']:,} images "
        f"({result['extracted']:,} extracted, {result['reused']:,} reused), "
        f"{len(result['skipped']):,} skipped."
    )
    yield next_step("probe", result["cache"])
