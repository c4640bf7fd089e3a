from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import aligned, metrics_table, noun_of, show, targets_table
from mpcache.config.choices import RESTRICTIONS
from mpcache.config.inputs import SourceConfig, TextConfig
from mpcache.figures import figure_text
from mpcache.specs import Json


@click.command("eval")
@click.argument("model")
@click.argument("source", metavar="SOURCE|CACHE")
@click.option(
    "--split",
    type=click.Choice(["train", "val", "test"]),
    help="The split to score.  [default: val and test]",
)
@click.option(
    "--restrict",
    type=click.Choice(RESTRICTIONS),
    default="auto",
    help="Let the model choose only among these classes.  [default: ImageNet-A's or -R's, on those sets]",
)
@options.min_confidence("Also give the share of the images that reach this confidence, and their accuracy.")
@options.settings_of(SourceConfig, (*options.TABLE_SETTINGS, "decimal_mark"))
@options.settings_of(TextConfig, ["text_column"])
@options.device()
@options.precision
@options.strict
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Score a run or an ONNX file on labelled images or texts.

    Classes are matched by name. Images in a source that has no splits count as its test split.

    \b
    Examples:
      mpcache eval model.onnx photos/test
      mpcache eval run photos.zarr --json
    """
    show(mpcache.evaluate(**arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    noun = noun_of(result)
    yield from metrics_table(result["metrics"])
    yield from targets_table(result["metrics_by_target"])
    yield f"Scored {' and '.join(f'{count:,} {split}' for split, count in result['splits'].items())} {noun}."
    for split, one in (result["answered"] or {}).items():
        accuracy = f", and {one['accuracy']:.1%} of those are right" if one["images"] else ""
        yield f"In {split}, {one['share']:.1%} of the {noun} ({one['images']:,}) are answered{accuracy}."
    if corruptions := result["corruptions"]:
        errors = [[name, figure_text("top1", one["error"])] for name, one in corruptions.items()]
        yield from aligned([["corruption", "error"], *errors])
    if result["mce"] is not None:
        yield f"mCE: {result['mce']:.1%}"
