from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import comparison_table, next_step, show
from mpcache.config.jobs import ProbeConfig
from mpcache.config.setting import given_values
from mpcache.specs import Json

SETTINGS = (
    "from_block",
    "seed",
    "epochs",
    "lr",
    "batch_size",
    "train_tokens",
    "balance",
    "samples",
    "precision",
    "max_memory",
)


@click.command("compare")
@click.argument("caches", metavar="CACHE...|RUN... [SOURCE]", nargs=-1, required=True)
@options.output("The folder for the runs and the report.  [default: the first cache's name, -compare]")
@click.option(
    "--heads", metavar="A[,B...]|all", help="The heads to try.  [default: linear,knn,mp,attentive,ridge]"
)
@click.option(
    "--tune", metavar="A[,B...]", help="Also try the mp head with each of these tunings, which is slow."
)
@click.option("--seeds", type=int, default=1, metavar="N", help="Train with N seeds, from --seed on.")
@options.settings_of(ProbeConfig, SETTINGS)
@options.device()
@options.force
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Try several heads, and say which to ship.

    With several caches of the same images, this compares their backbones too. The best is chosen on the
    validation split. Each row is saved as a run. Middle blocks that a cache has are tried too.

    Finished runs are compared on a cache, a folder or a table: by default, the first run's.

    \b
    Examples:
      mpcache compare photos.zarr
      mpcache compare dinov2.zarr convnext.zarr -o backbones --heads all --seeds 3
      mpcache compare photos.zarr --tune psrp,lora --from-block 8
      mpcache compare old-run new-run photos.zarr
    """
    show(mpcache.compare(**given_values(arguments)), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    yield from comparison_table(result)
    best = result["best"]["run"]
    if result["dataset"]:
        yield f"Wrote {result['report']}. Best on {result['dataset']}: {best}."
    else:
        yield f"Wrote {result['report']}, and each row's run beside it. Best on validation: {best}."
    yield next_step("export-onnx", best)
