from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.help import SectionedCommand, help_all
from mpcache.cli.launch import spread_over_gpus
from mpcache.cli.output import aligned, metrics_table, next_step, show, targets_table
from mpcache.config.jobs import ProbeConfig
from mpcache.config.setting import given_values
from mpcache.figures import TITLES, figure_text
from mpcache.report.cells import model_name, series_cells
from mpcache.specs import Json

COMMON = (
    "head",
    "tune",
    "from_block",
    "blocks",
    "balance",
    "seed",
    "samples",
    "epochs",
    "lr",
    "batch_size",
    "device",
    "force",
)


@click.command("probe", cls=SectionedCommand, common=COMMON)
@click.argument("source", metavar="CACHE|SOURCE")
@options.output("The run's folder.  [default: the input's name and the head's]")
@options.recipe(
    "Take settings from paper, vtab, mae-linear, superglue, a TOML file or a run. Flags override them."
)
@options.settings_of(ProbeConfig)
@options.as_json
@help_all
def command(source: str, as_json: bool, device: str | None, **arguments: Any) -> None:
    """Train a classifier, and save it as a run.

    On a cache from `mpcache extract`, this takes seconds. With --tune, or with images in place of a cache,
    every step runs the backbone (with --from-block, only its end), and the same command resumes a training
    that was stopped. Every choice is made on the validation split; the test split is only scored.
    A table of texts, or a SuperGLUE task, trains a text encoder live.

    \b
    Examples:
      mpcache probe photos.zarr
      mpcache probe photos.zarr -o run --lr 1e-3,3e-3,1e-2 --epochs 30
      mpcache probe photos.zarr --head mp+ --from-block 8
      mpcache probe photos/ --backbone convnext_tiny --head linear --tune ssf
      mpcache probe reviews.csv --text-column body --tune e2vpt
    """
    show(
        mpcache.probe(source, device=spread_over_gpus(device or "auto"), **given_values(arguments)),
        as_json,
        describe,
    )


def describe(result: Json) -> Iterator[str]:
    if "results" in result:
        yield from aligned(series_cells(result))
        yield f"Wrote {result['report']}, and each run beside it."
        yield next_step("export-onnx", result["results"][-1]["seeds"][0]["run"])
        return
    yield from metrics_table(result["metrics"])
    yield from targets_table(result["metrics_by_target"])
    if share := result["choices"].get("linear_share"):
        yield f"Mixed in {share:.0%} of the linear probe, which scored best on validation."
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
    yield next_step("export-onnx", result["run"])
