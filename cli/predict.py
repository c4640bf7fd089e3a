from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import print_lines, show
from mpcache.specs import Json

if TYPE_CHECKING:
    from mpcache.inference.predictor import Prediction


@click.command("predict")
@click.argument("model")
@click.argument("images", metavar="IMAGE|FOLDER...", nargs=-1, required=True)
@options.output("Write one row for each image to this .csv or .jsonl file, as the images are finished.")
@click.option(
    "--top-k",
    type=int,
    metavar="K",
    help="Give the K most likely classes.  [default: the predicted one; in JSON, all]",
)
@options.device()
@options.precision
@options.strict
@options.force
@options.as_json
def command(as_json: bool, model: str, output: str | None, force: bool, **arguments: Any) -> None:
    """Classify images with a run or an ONNX file.

    Folders are searched recursively.

    \b
    Examples:
      mpcache predict model.onnx photo.jpg --top-k 3
      mpcache predict run inbox/ -o predictions.csv
    """
    if as_json or output is not None:
        show(mpcache.predict(model, output=output, force=force, **arguments), as_json, describe)
        return
    from mpcache.inference.predictor import Predictor  # it imports NumPy, which --help does without

    predictor = Predictor(Path(model), **arguments)
    with closing(predictor.batches()) as batches:
        for batch in batches:
            print_lines(_line(prediction, predictor.top_k) for prediction in batch)


def describe(result: Json) -> Iterator[str]:
    yield f"Wrote {result['output']}: {result['images']:,} classified, {len(result['skipped']):,} skipped."


def _line(prediction: "Prediction", top_k: int | None) -> str:
    if not prediction.task.has_classes:
        parts = [f"{name} {value:.7g}" for name, value in prediction.as_json(None)["values"].items()]
    else:
        parts = [
            f"{name} {share:.1%}"
            for name, share in prediction.ranked(top_k or len(prediction.labels)).items()
        ]
    return f"{prediction.path}  {', '.join(parts) or '(no label)'}"
