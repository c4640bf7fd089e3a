"""The commands that train models."""

from collections.abc import Iterator

import click

from mpcache.api.keywords import TrainingKeywords
from mpcache.cli import caches, inference, options
from mpcache.cli.options import Job, SectionedJob
from mpcache.cli.output import (
    aligned,
    comparison_table,
    metrics_table,
    next_step,
    targets_table,
    with_verdict,
)
from mpcache.config.inputs import BackboneConfig, SourceConfig
from mpcache.config.jobs import ExecutionConfig, ExtractConfig, ProbeConfig
from mpcache.config.training import TrainConfig
from mpcache.report.cells import fit_notes, model_name, series_cells
from mpcache.runtime.display import TITLES, metric_text
from mpcache.specs import Json

EXTRACTION = (*SourceConfig.settings(), *BackboneConfig.settings(), "dtype", "blocks", "views", "flip")
COMMON_IN_FIT = ("task", "backbone", "img_size", "balance", "samples", "force")
COMMON_IN_PROBE = (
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


@click.command("fit", cls=SectionedJob, common=COMMON_IN_FIT)
@click.argument("source")
@options.output(
    help="The folder for the model, the report, the cache and the runs.  [default: SOURCE's name, -fit]"
)
@click.option(
    "--time-limit",
    type=float,
    metavar="SECONDS",
    help="The total time, with extraction and export.  [default: 600 after extraction]",
)
@click.option(
    "--max-latency",
    type=float,
    metavar="MS",
    help="Ship the best model whose file answers one image within this time on this device.",
)
@click.option(
    "--refit/--no-refit", default=None, help="Train the winner on the validation images too.  [default: on]"
)
@options.from_config(ExtractConfig, EXTRACTION)
@options.from_config(TrainConfig, ("balance", "seed", "samples", "precision"))
@options.from_config(ExecutionConfig, [name for name in ExecutionConfig.settings() if name != "device"])
@options.device()
def fit(result: Json) -> Iterator[str]:
    """Go from labelled images to the best model that the time allows.

    This chooses a backbone, extracts SOURCE, tries heads and then tunings, blends the best on validation,
    and exports a checked ONNX file. SOURCE is what `mpcache extract` takes, or a cache. Run it again with
    more time to try more: the cache and the finished runs are reused.

    \b
    Examples:
      mpcache fit photos/
      mpcache fit labels.csv -o shelves --task multilabel --time-limit 3600
    """
    yield from comparison_table(result)
    yield from fit_notes(result)
    yield from (f"{row['name']} was left out. {row['reason']}" for row in result["left_out"])
    yield (
        f"Wrote {result['model']} in {result['seconds']:,.0f} s: {model_name(result['best'])}, checked "
        f"against PyTorch. Report: {result['report']}"
    )
    if result["max_latency"]:
        yield f"It answers one image in {result['export']['latency_ms']['1']:.1f} ms."
    if result["previous"]:
        yield f"The model that it supersedes is in {result['previous']}."
    yield next_step("predict", result["model"], "IMAGE")


@click.command("probe", cls=SectionedJob, common=COMMON_IN_PROBE, multi_gpu=True)
@click.argument("source", metavar="CACHE|SOURCE")
@options.output(help="The run's folder.  [default: the input's name and the head's]")
@options.recipe(
    help="Take settings from paper, vtab, mae-linear, superglue, a TOML file or a run. Flags override them."
)
@options.from_config(ProbeConfig)
def probe(result: Json) -> Iterator[str]:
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
    if "results" in result:
        yield from aligned(series_cells(result))
        yield f"Wrote {result['report']}, and each run beside it."
        yield next_step("export-onnx", result["results"][-1]["seeds"][0]["run"])
        return
    yield from with_verdict(result, metrics_table(result))
    yield from targets_table(result["metrics_by_target"])
    if weight := result["choices"].get("linear_share"):
        yield f"Mixed in {weight:.0%} of the linear probe, which scored best on validation."
    if cached := result["cached"]:
        name, before = next(iter(cached["metrics"]["val"].items()))
        yield (
            f"Validation {TITLES[name]}: {metric_text(name, result['metrics']['val'][name])} tuned, "
            f"{metric_text(name, before)} for {result['head']} on the cache, in {cached['seconds']:.1f} s."
        )
    if pruning := result["pruning"]:
        yield (
            f"Pruned {pruning['share']:.1%} of the visual prompts: {pruning['tokens']} tokens, and "
            f"{pruning['segments']} segments of each other one. "
            f"{pruning['parameters_left']:,} parameters are left."
        )
    calibration = result["calibration"]
    if calibration and calibration["error"]:
        split, error = list(calibration["error"].items())[-1]
        yield (
            f"Calibration error on {split}: {error['before']:.1%} before and {error['after']:.1%} after a "
            f"temperature of {calibration['temperature']:.3g}"
            f"{' and a shift to rare classes' if calibration['shifted'] else ''}."
        )
    yield (
        f"Wrote {result['run']}: {model_name(result)}, {result['trainable_parameters']:,} parameters, "
        f"trained in {result['seconds']['train']:.1f} s. Report: {result['report']}"
    )
    yield next_step("export-onnx", result["run"])


@click.command("compare", cls=Job)
@click.argument("caches", metavar="CACHE...|RUN... [SOURCE]", nargs=-1, required=True)
@options.output(help="The folder for the runs and the report.  [default: the first cache's name, -compare]")
@click.option(
    "--heads", metavar="A[,B...]|all", help="The heads to try.  [default: linear,knn,mp,attentive,ridge]"
)
@click.option(
    "--tune", metavar="A[,B...]", help="Also try the mp head with each of these tunings, which is slow."
)
@click.option("--seeds", type=int, default=1, metavar="N", help="Train with N seeds, from --seed on.")
@options.from_config(ProbeConfig, (*TrainingKeywords.__annotations__, "precision", "max_memory"))
@options.device()
@options.force
def compare(result: Json) -> Iterator[str]:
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
    yield from comparison_table(result)
    best = result["best"]["run"]
    if result["dataset"]:
        yield f"Wrote {result['report']}. Best on {result['dataset']}: {best}."
    else:
        yield f"Wrote {result['report']}, and each row's run beside it. Best on validation: {best}."
    yield next_step("export-onnx", best)


@click.command("demo", cls=Job)
@options.output(default="mpcache-demo", show_default=True, help="The folder to work in.")
@options.device()
@options.force
def demo(result: Json) -> Iterator[str]:
    """Run all three steps on handwritten digits.

    It downloads the default backbone (88 MB) once.

    \b
    Examples:
      mpcache demo
    """
    for step in (caches.extract, probe, inference.export_onnx):
        *lines, _next_step = step.describe(result[step.function])
        yield from lines
    yield next_step("predict", result["export_onnx"]["model"], f"{result['source']}/test/7")
