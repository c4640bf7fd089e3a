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
@click.option(
    "--top-k", type=int, metavar="K", help="Classes to give.  [default: the predicted; with --json, all]"
)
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
    show(mpcache.predict(top_k=top_k, **arguments), as_json, lambda result: describe(result, top_k))


def describe(result: Json, top_k: int | None) -> Iterator[str]:
    for prediction in result["predictions"]:
        if "values" in prediction:
            parts = [f"{name} {value:.7g}" for name, value in prediction["values"].items()]
        else:
            shares = prediction["probabilities"]
            names = list(shares)[:top_k] if top_k else prediction.get("labels", [prediction.get("label")])
            parts = [f"{name} {shares[name]:.1%}" for name in names]
        yield f"{prediction['path']}  {', '.join(parts) or '(no label)'}"
