from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.help import SectionedCommand, help_all
from mpcache.cli.output import comparison_table, next_step, show
from mpcache.config.inputs import BackboneConfig, SourceConfig
from mpcache.config.jobs import ExecutionConfig, ExtractConfig
from mpcache.config.setting import given_values
from mpcache.config.training import TrainConfig
from mpcache.report.cells import model_name
from mpcache.specs import Json

OF_EXTRACT = (*SourceConfig.settings(), *BackboneConfig.settings(), "dtype", "blocks", "views", "flip")


@click.command(
    "fit", cls=SectionedCommand, common=("task", "backbone", "img_size", "balance", "samples", "force")
)
@click.argument("source")
@options.output(
    "The folder for the model, the report, the cache and the runs.  [default: SOURCE's name, -fit]"
)
@click.option(
    "--time-limit",
    type=float,
    metavar="SECONDS",
    help="The total time, with extraction and export.  [default: 600 after extraction]",
)
@options.settings_of(ExtractConfig, OF_EXTRACT)
@options.settings_of(TrainConfig, ("balance", "seed", "samples", "precision"))
@options.settings_of(ExecutionConfig, [name for name in ExecutionConfig.settings() if name != "device"])
@options.device()
@options.as_json
@help_all
def command(source: str, as_json: bool, **arguments: Any) -> None:
    """Go from labelled images to the best model that the time allows.

    This extracts SOURCE, tries heads and then tunings, chooses on the validation split, and exports the
    winner as a checked ONNX file. SOURCE is what `mpcache extract` takes, or a cache. Run it again with more
    time to try more: the cache and the finished runs are reused.

    \b
    Examples:
      mpcache fit photos/
      mpcache fit labels.csv -o shelves --task multilabel --time-limit 3600
    """
    show(mpcache.fit(source, **given_values(arguments)), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    yield from comparison_table(result)
    yield from (f"{one['name']} was left out. {one['reason']}" for one in result["left_out"])
    yield (
        f"Wrote {result['model']} in {result['seconds']:,.0f} s: {model_name(result['best'])}, checked "
        f"against PyTorch. Report: {result['report']}"
    )
    if result["previous"]:
        yield f"The model that it supersedes is in {result['previous']}."
    yield next_step("predict", result["model"], "IMAGE")
