"""The commands that use or export a trained model."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.options import Job
from mpcache.cli.output import (
    aligned,
    metrics_table,
    next_step,
    print_lines,
    sample_noun,
    show,
    targets_table,
    with_verdict,
)
from mpcache.config.inputs import RESTRICTIONS, SourceConfig, TextConfig
from mpcache.config.training import TrainConfig
from mpcache.errors import require_at_least
from mpcache.runtime.display import TITLES, label_text, metric_text
from mpcache.specs import Json

if TYPE_CHECKING:
    from mpcache.model.predictions import Prediction


@click.command("predict")
@click.argument("model")
@click.argument("images", metavar="IMAGE|FOLDER...|CACHE|TABLE", nargs=-1, required=True)
@options.output(help="Write one row for each image to this .csv or .jsonl file, as the images are finished.")
@click.option(
    "--top-k",
    type=int,
    metavar="K",
    help="Give the K most likely classes.  [default: the predicted one; in JSON, all]",
)
@options.min_confidence(
    help="Abstain where the model is less sure than this. A run's report suggests values."
)
@click.option(
    "--explain",
    metavar="FOLDER",
    help="Write a page there with each image's nearest training images, and a map of what drove its class.",
)
@options.from_config(TextConfig, ["text_column"])
@options.device()
@options.precision
@options.strict
@options.force
@options.as_json
def predict(
    as_json: bool, output: str | None, top_k: int | None, explain: str | None, force: bool, **arguments: Any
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
        result = mpcache.predict(output=output, top_k=top_k, explain=explain, force=force, **arguments)
        show(result, as_json, _describe_written)
        return
    from mpcache.api.inference import start_predicting  # it imports NumPy, which --help does without

    require_at_least(1, top_k=top_k)
    _, _, batches = start_predicting(**arguments)
    with closing(batches):
        for batch in batches:
            print_lines(_prediction_line(prediction, top_k) for prediction in batch)


def _describe_written(result: Json) -> Iterator[str]:
    counts = f"{result['images']:,} classified, {len(result['skipped']):,} skipped"
    yield f"Wrote {' and '.join(filter(None, (result['output'], result['explanations'])))}: {counts}."


def _prediction_line(prediction: "Prediction", top_k: int | None) -> str:
    if not prediction.task.has_classes:
        answer = label_text(prediction.as_json(None)["values"])
    else:
        ranked = prediction.ranked(top_k or len(prediction.labels))
        answer = label_text([f"{name} {probability:.1%}" for name, probability in ranked.items()])
    if prediction.abstained:
        answer = f"(not sure: {answer})"
    novelty = "" if prediction.novelty is None else f"  novelty {prediction.novelty:.3f}"
    return f"{prediction.path}  {answer}{novelty}"


@click.command("eval", cls=Job)
@click.argument("model")
@click.argument("source", metavar="SOURCE|CACHE")
@options.output(help="Also write the report, into this folder.")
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
@options.min_confidence(
    help="Also give the share of the images that reach this confidence, and their accuracy."
)
@options.from_config(SourceConfig, (*options.TABLE_SETTINGS, "decimal_mark"))
@options.from_config(TextConfig, ["text_column"])
@options.from_config(TrainConfig, ["samples"])
@options.device()
@options.precision
@options.strict
@options.force
def evaluate(result: Json) -> Iterator[str]:
    """Score a run or an ONNX file on labelled images or texts.

    Classes are matched by name. Images in a source that has no splits count as its test split.

    \b
    Examples:
      mpcache eval model.onnx photos/test
      mpcache eval run march/ -o march-report
    """
    noun = sample_noun(result)
    yield from with_verdict(result, metrics_table(result))
    yield from targets_table(result["metrics_by_target"])
    yield f"Scored {' and '.join(f'{count:,} {split}' for split, count in result['splits'].items())} {noun}."
    for split, sure in (result["answered"] or {}).items():
        accuracy = f", and {sure['accuracy']:.1%} of those are right" if sure["images"] else ""
        yield f"In {split}, {sure['share']:.1%} of the {noun} ({sure['images']:,}) are answered{accuracy}."
    if corruptions := result["corruptions"]:
        errors = [[name, metric_text("top1", scores["error"])] for name, scores in corruptions.items()]
        yield from aligned([["corruption", "error"], *errors])
    if result["mce"] is not None:
        yield f"mCE: {result['mce']:.1%}"
    if result["report"]:
        yield f"Wrote {result['report']}."


@click.command("export-onnx", cls=Job)
@click.argument("run")
@options.output(help="The file to write.  [default: RUN's name, .onnx]")
@click.option(
    "--target",
    type=click.Choice(["cpu", "cuda", "portable"]),
    help="What runs the file: ONNX Runtime on a CPU or on CUDA, or another runtime, such as TensorRT, "
    "OpenVINO or OpenCV.  [default: as --device; cuda with --fp16 or --triton]",
)
@click.option("--fp16", is_flag=True, help="Store the weights in half precision, for GPUs.")
@click.option(
    "--int8",
    is_flag=True,
    help="Store the weights as 8-bit integers, for CPUs. The file is kept only if it loses at most one "
    "point on the validation images.",
)
@click.option(
    "--validation",
    metavar="SOURCE",
    help="The labelled images on which --int8 is checked.  [default: those that the run was validated on]",
)
@click.option(
    "--head-only",
    is_flag=True,
    help="Leave out the backbone: the model takes cached features instead of images.",
)
@click.option("--novelty", is_flag=True, help="Add the novelty score as the last output.")
@click.option("--serve", is_flag=True, help="Write serve.py beside the model. It runs it without mpcache.")
@click.option(
    "--triton",
    metavar="FOLDER",
    help="Write the model, its labels and a config into this Triton model repository. The file is written "
    "elsewhere too only with -o.",
)
@click.option(
    "--opset", type=int, default=18, show_default=True, help="The version of the ONNX operator set."
)
@options.device("Where the check runs: auto, cpu, cuda or cuda:N.")
@options.force
def export_onnx(result: Json) -> Iterator[str]:
    """Write a run as one checked ONNX model.

    The file takes uint8 images and gives logits and probabilities. It is kept only if ONNX Runtime
    reproduces PyTorch on real images.

    \b
    Examples:
      mpcache export-onnx run -o model.onnx
      mpcache export-onnx run -o half.onnx --fp16 --device cuda
      mpcache export-onnx run -o handover/model.onnx --target portable --serve
      mpcache export-onnx run -o small.onnx --int8
      mpcache export-onnx run --novelty --triton models
    """
    latencies = ", ".join(f"{ms:.1f} ms at batch {size}" for size, ms in result["latency_ms"].items())
    yield f"Checked against PyTorch on {result['provider']}:"
    difference = f"  largest difference  {result['max_difference']:.1e}"
    if result["task"] == "regression":
        yield f"{difference} standard deviations of a target"
    else:
        yield f"{difference} in probabilities, {result['max_logit_difference']:.1e} in logits"
    if result["max_novelty_difference"] is not None:
        yield f"                      {result['max_novelty_difference']:.1e} in novelty"
    if result["agreement"] is not None:
        yield f"  agreement           {result['agreement']:.0%} of labels"
    yield f"  latency             {latencies}"
    if check := result["accuracy"]:
        before, after = (metric_text(check["metric"], check[kind]) for kind in ("float32", "int8"))
        yield (
            f"On {check['images']:,} validation images of {check['source']}, {TITLES[check['metric']]} is "
            f"{after} in int8, and {before} in float32."
        )
    data = f" and {result['external_data']}; keep them together" if result["external_data"] else ""
    yield f"Wrote {result['model']}{data}. Its target is {result['target']}."
    if result["server"]:
        yield f"Wrote {result['server']}."
    if result["triton"]:
        yield f"Wrote the Triton model {result['triton']}."
    if result["head_only"]:
        yield next_step("eval", result["model"], "CACHE")
    else:
        yield next_step("predict", result["model"], "TABLE" if "input" in result else "IMAGE")
