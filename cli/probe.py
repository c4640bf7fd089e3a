from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options, training_options
from mpcache.cli.launch import spread_over_gpus
from mpcache.cli.output import aligned, metrics_table, next_step, show, targets_table
from mpcache.cli.sections import SectionedCommand, section
from mpcache.figures import TITLES, figure_text
from mpcache.report.cells import model_name, series_cells
from mpcache.specs import Json

SHARING_NOTE = (
    "Before you share the run: it holds up to eight of your images, and its report shows more. "
    "--no-samples leaves them all out."
)


@click.command("probe", cls=SectionedCommand)
@click.argument("source", metavar="CACHE|SOURCE")
@options.output("The run's folder.  [default: the input's name and the head's]")
@options.recipe("Take settings from paper, vtab, mae-linear, a TOML file or a run. Flags override it.")
@options.device("auto, cpu, cuda, cuda:N, cuda:all or mps.")
@options.precision(None)
@training_options.max_memory
@options.workers
@training_options.samples
@options.force
@options.as_json
@training_options.head
@training_options.training
@training_options.protocol
@training_options.tuning
@training_options.augmentation
@section(
    "Without a cache, as for extract",
    options.backbone,
    options.task,
    options.label_table("Where a table's paths start, or where a cache's images are now."),
    options.decimal_mark,
    options.column("group"),
    options.val_fraction,
    options.strict,
    click.option("--cache-dir", metavar="FOLDER", help="Extract into this folder first, and train on that."),
)
def command(as_json: bool, device: str, **arguments: Any) -> None:
    """Train a head, and perhaps tune the backbone.

    A head trains on a cache in seconds. With a tuning, or with images in place of a cache, training is
    live; if it is stopped, the same command resumes it. Every choice is made on the validation split;
    the test split is only scored.

    \b
    Examples:
      mpcache probe photos.zarr
      mpcache probe photos.zarr -o run --lr 1e-3,3e-3,1e-2 --epochs 30
      mpcache probe photos.zarr --head mp+
      mpcache probe photos/ --backbone convnext_tiny --head linear --tune ssf
      mpcache probe photos.zarr --shots 1,2,4,8,16
      mpcache probe vtab-1k/ --recipe vtab
    """
    device = spread_over_gpus(device)
    show(mpcache.probe(device=device, **arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
    if "results" in result:
        yield from aligned(series_cells(result))
        yield f"Wrote {result['report']}, and each run beside it."
        yield next_step("export-onnx", result["results"][-1]["seeds"][0]["run"])
        return
    yield from metrics_table(result["metrics"])
    yield from targets_table(result["metrics_by_target"])
    if share := result["choices"].get("linear_share"):
        yield f"On validation's advice, {share:.0%} of this head is the linear probe."
    if cached := result["cached"]:
        name, before = next(iter(cached["metrics"]["val"].items()))
        yield (
            f"Validation {TITLES[name]}: {figure_text(name, result['metrics']['val'][name])} tuned, "
            f"{figure_text(name, before)} for {result['head']} on the cache, in {cached['seconds']:.1f} s."
        )
    if pruning := result["pruning"]:
        yield (
            f"Pruned {pruning['share']:.1%} of the visual prompts: {pruning['tokens']} tokens, and "
            f"{pruning['segments']} segments of each other one. "
            f"{pruning['parameters_left']:,} parameters are left."
        )
    if (calibration := result["calibration"]) and calibration["error"]:
        split, error = list(calibration["error"].items())[-1]
        yield (
            f"Calibration error on {split}: {error['before']:.1%} before and {error['after']:.1%} after a "
            f"temperature of {calibration['temperature']:.3g}."
        )
    yield (
        f"Wrote {result['run']}: {model_name(result)}, {result['trainable_parameters']:,} parameters, "
        f"trained in {result['seconds']['train']:.1f} s. Report: {result['report']}"
    )
    if result["samples"]:
        yield SHARING_NOTE
    yield next_step("export-onnx", result["run"])
