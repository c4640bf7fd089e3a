from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import print_lines, show
from mpcache.config.inputs import TextConfig
from mpcache.errors import require_at_least
from mpcache.figures import label_text
from mpcache.specs import Json

if TYPE_CHECKING:
    from mpcache.model.prediction import Prediction


@click.command("predict")
@click.argument("model")
@click.argument("images", metavar="IMAGE|FOLDER...|CACHE|TABLE", nargs=-1, required=True)
@options.output("Write one row for each image to this .csv or .jsonl file, as the images are finished.")
@click.option(
    "--top-k",
    type=int,
    metavar="K",
    help="Give the K most likely classes.  [default: the predicted one; in JSON, all]",
)
@options.min_confidence("Abstain where the model is less sure than this. A run's report suggests values.")
@click.option(
    "--explain",
    metavar="FOLDER",
    help="Write a page there with each image's nearest training images, and a map of what drove its class.",
)
@options.settings_of(TextConfig, ["text_column"])
@options.device()
@options.precision
@options.strict
@options.force
@options.as_json
def command(
    as_json: bool,
    model: str,
    output: str | None,
    top_k: int | None,
    explain: str | None,
    force: bool,
    **arguments: Any,
) -> None:
    """Classify images with a run or an ONNX file.

    Folders are searched recursively. A cache is scored without its images. Novelty is the share of the
    validation images that were more like the training images than this one is. A model of text takes a table.

    \b
    Examples:
      mpcache predict model.onnx photo.jpg --top-k 3
      mpcache predict run inbox/ -o predictions.csv
      mpcache predict run inbox.zarr -o predictions.csv --min-confidence 0.9
      mpcache predict run photo.jpg --explain why
    """
    if as_json or output is not None or explain is not None:
        show(
            mpcache.predict(model, output=output, top_k=top_k, explain=explain, force=force, **arguments),
            as_json,
            describe,
        )
        return
    from mpcache.jobs.predict import start_predicting  # it imports NumPy, which --help does without

    require_at_least(1, top_k=top_k)
    _, _, batches = start_predicting(model, **arguments)
    with closing(batches):
        for batch in batches:
            print_lines(_line(prediction, top_k) for prediction in batch)


def describe(result: Json) -> Iterator[str]:
    counts = f"{result['images']:,} classified, {len(result['skipped']):,} skipped"
    yield f"Wrote {' and '.join(filter(None, (result['output'], result['explanations'])))}: {counts}."


def _line(prediction: "Prediction", top_k: int | None) -> str:
    if not prediction.task.has_classes:
        answer = label_text(prediction.as_json(None)["values"])
    else:
        ranked = prediction.ranked(top_k or len(prediction.labels))
        answer = label_text([f"{name} {share:.1%}" for name, share in ranked.items()])
    if prediction.abstained:
        answer = f"(not sure: {answer})"
    novelty = "" if prediction.novelty is None else f"  novelty {prediction.novelty:.3f}"
    return f"{prediction.path}  {answer}{novelty}"
