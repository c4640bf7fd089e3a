from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import metrics_table, show


@click.command("eval")
@click.argument("model")
@click.argument("source", metavar="SOURCE|CACHE")
@click.option("--split", type=click.Choice(["train", "val", "test"]), help="[default: val and test]")
@options.label_table()
@options.device()
@options.precision("fp32")
@options.strict
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Score a run or an ONNX file on labelled images.

    Classes are matched by name. Images in a source that has no splits count as its test split.

    \b
    Examples:
      mpcache eval model.onnx photos/test
      mpcache eval run photos.zarr --json
    """
    show(mpcache.evaluate(**arguments), as_json, lambda result: metrics_table(result["metrics"]))
