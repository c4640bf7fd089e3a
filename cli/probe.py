from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.launch import spread_over_gpus
from mpcache.cli.output import metrics_table, next_step, show
from mpcache.specs import Json


@click.command("probe")
@click.argument("source", metavar="CACHE")
@options.output("The run's folder.  [default: CACHE's name and the head's]")
@click.option("--head", metavar="NAME", default="mp", show_default=True, help="mp or linear.")
@click.option(
    "--centring",
    type=click.Choice(["tokens", "scalar"]),
    help="How MP centres its moments; scalar is the paper's.  [default: tokens]",
)
@click.option("--mix/--no-mix", default=True, help="Mix a linear probe into MP as validation advises.")
@click.option("--epochs", type=int, help="[default: by the number of images]")
@click.option("--lr", type=options.Numbers(float), metavar="X[,Y...]", help="Of several, the best is kept.")
@click.option("--batch-size", type=int, help="Over all ranks.  [default: by the number of images]")
@click.option("--train-tokens", type=int, metavar="N", help="Tokens drawn from each image in a step.")
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same run.")
@options.device("auto, cpu, cuda, cuda:N, cuda:all or mps.")
@options.precision("auto", ("auto", "fp32", "bf16"))
@click.option("--max-memory", type=float, metavar="GB", help="Stream tokens that need more.  [default: free]")
@options.force
@options.as_json
def command(as_json: bool, device: str, **arguments: Any) -> None:
    """Train a head on a cache.

    Every choice is made on the validation split; the test split is only scored.

    \b
    Examples:
      mpcache probe photos.zarr
      mpcache probe photos.zarr -o linear-run --head linear
      mpcache probe photos.zarr -o run --lr 1e-3,3e-3,1e-2 --epochs 30
    """
    device = spread_over_gpus(device)
    show(mpcache.probe(device=device, **arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    yield from metrics_table(result["metrics"])
    yield (
        f"Wrote {result['run']}: the {result['head']} head, {result['trainable_parameters']:,} parameters, "
        f"trained in {result['seconds']['train']:.1f} s."
    )
    yield next_step("export-onnx", result["run"])
