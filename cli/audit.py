from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import aligned, next_step, show
from mpcache.figures import label_text
from mpcache.specs import Json

SHOWN = 5


@click.command("audit")
@click.argument("cache")
@options.output("The folder for the page and the table.  [default: CACHE's name, -audit]")
@click.option("--root", metavar="FOLDER", help="Where the cache's images are now, for the page's thumbnails.")
@options.device()
@options.force
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Find likely wrong labels, and near-duplicates.

    This writes a page of thumbnails, and a table of all labels with the suspects first. Correct the table
    and give it to `mpcache extract`, which then computes nothing.

    \b
    Examples:
      mpcache audit photos.zarr -o audit
      mpcache extract audit/labels.csv -o photos.zarr
    """
    show(mpcache.audit(**arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    suspects, pairs = result["suspects"], result["duplicates"]
    if rows := [
        [one["path"], label_text(one["label"]), label_text(one["suggested"])] for one in suspects[:SHOWN]
    ]:
        yield from map(str.rstrip, aligned([["most suspect", "label", "suggested"], *rows], names=3))
    yield (
        f"Suspect labels: {len(suspects):,} of {result['images']:,}. Pairs of near-duplicates: "
        f"{len(pairs):,}, of which {sum(pair['across_splits'] for pair in pairs):,} lie across splits."
    )
    if any(one["split"] != "train" for one in suspects):
        yield "Correcting only the suspects of the test or validation split makes its figure optimistic."
    if result["command"]:
        yield f"Look at {result['report']}, and correct {result['table']}."
        yield next_step(*result["command"])
    else:
        yield f"Look at {result['report']}, and correct the labels in your dataset."
