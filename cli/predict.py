from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import show
from mpcache.specs import Json


@click.command("predict")
@click.argument("model")
@click.argument("images", metavar="IMAGE|FOLDER...", nargs=-1, required=True)
@click.option("--top-k", type=int, metavar="K", help="Classes to give.  [default: 1; with --json, all]")
@options.device()
@options.precision("fp32")
@options.strict
@options.as_json
def command(as_json: bool, top_k: int | None, **arguments: Any) -> None:
    """Classify images with a run or an ONNX file.

    Folders are searched recursively.

    \b
    Examples:
      mpcache predict model.onnx photo.jpg --top-k 3
      mpcache predict run inbox/ --json > predictions.json
    """
    if top_k is None and not as_json:
        top_k = 1
    show(mpcache.predict(top_k=top_k, **arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    for prediction in result["predictions"]:
        shares = (f"{label} {share:.1%}" for label, share in prediction["probabilities"].items())
        yield f"{prediction['path']}  {', '.join(shares)}"
