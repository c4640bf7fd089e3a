from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import aligned, show
from mpcache.config.inputs import SourceConfig
from mpcache.report.cells import recall_cells
from mpcache.specs import Json


@click.command("recall")
@click.argument("source", metavar="CACHE|SOURCE")
@options.output("The report to write.  [default: the input's name, -recall.html]")
@click.option("--run", metavar="RUN", help="Embed the images with this run's backbone, tuned or not.")
@click.option(
    "--split", type=click.Choice(["val", "test"]), help="The split to search within.  [default: test]"
)
@click.option(
    "--seed", type=int, default=0, show_default=True, help="The seed of the map into the Poincaré ball."
)
@options.settings_of(SourceConfig, options.TABLE_SETTINGS)
@options.device()
@options.strict
@options.force
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Measure how well embeddings find their own class.

    Gives Recall@K by cosine distance, and in a Poincaré ball whose map is trained on the training split.

    \b
    Examples:
      mpcache recall photos.zarr
      mpcache recall photos.zarr --run photos-mp+
    """
    show(mpcache.recall(**arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    yield from aligned(recall_cells(result))
    yield f"Wrote {result['report']}, for {result['images']:,} {result['split']} images."
