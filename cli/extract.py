import json
from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.launch import spread_over_gpus
from mpcache.cli.output import next_step, show
from mpcache.specs import DEFAULT_BACKBONE, Json


def _json_object(ctx: click.Context, param: click.Parameter, text: str | None) -> Json | None:
    try:
        return None if text is None else {**json.loads(text)}
    except (TypeError, ValueError):
        raise click.BadParameter("""it must be a JSON object, such as '{"depth": 6}'.""") from None


@click.command("extract")
@click.argument("source")
@options.output("The cache: .zarr, .h5 or .hdf5.  [default: SOURCE's name, .zarr]")
@click.option(
    "--backbone",
    metavar="NAME",
    default=DEFAULT_BACKBONE,
    show_default=True,
    help="A timm name, or a Transformers ViT or DINOv2 on the Hub or in a folder.",
)
@click.option("--weights", metavar="FILE|none", help="Load these weights; `none` for random ones.")
@click.option("--img-size", type=int, help="Side of the input in pixels.  [default: the backbone's]")
@click.option("--backbone-args", metavar="JSON", callback=_json_object, help="For timm's constructor.")
@click.option(
    "--mean",
    type=options.Numbers(float),
    metavar="R,G,B",
    help="For pixels from 0 to 1.  [default: the backbone's]",
)
@click.option(
    "--std", type=options.Numbers(float), metavar="R,G,B", help="Goes with --mean.  [default: the backbone's]"
)
@click.option("--bands", type=options.Numbers(int), metavar="R,G,B", help="One or three bands, from 1.")
@click.option(
    "--window",
    type=options.Numbers(float),
    metavar="LOW,HIGH",
    help="Black and white in 16-bit or float images.",
)
@options.label_table
@options.column("group")
@click.option("--val-fraction", type=float, help="Share carved off if there is no val split.  [default: 0.2]")
@click.option("--seed", type=int, help="For the carved split and the views.  [default: 0]")
@click.option(
    "--dtype",
    type=click.Choice(["float16", "float32", "int8"]),
    default="float16",
    show_default=True,
    help="How tokens are stored.",
)
@click.option("--pool", type=int, default=1, metavar="K", help="Average K by K tokens into one.")
@click.option("--summary-only", is_flag=True, help="Store no tokens: enough for the linear head.")
@click.option("--views", type=int, metavar="K", help="Also cache K augmented views of each training image.")
@click.option("--flip/--no-flip", default=None, help="Whether views may be mirrored.  [default: flip]")
@options.device("auto, cpu, cuda, cuda:N, cuda:all or mps.")
@options.precision("auto")
@click.option("--batch-size", type=int, help="Images in one forward pass.  [default: by device]")
@click.option("--workers", type=int, help="Processes that decode images.  [default: by cores]")
@options.strict
@options.force
@options.as_json
def command(as_json: bool, device: str, **arguments: Any) -> None:
    """Cache a frozen backbone's features.

    SOURCE is a folder of class folders, with or without train/, val/ and test/ above them, or a label
    table (CSV, TSV, JSON Lines, or `path label` lines). Run it again to resume, or to follow changes
    to the images: only what is new is computed.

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
