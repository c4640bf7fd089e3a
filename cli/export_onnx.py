from collections.abc import Iterator
from typing import Any

import click

import mpcache
from mpcache.cli import options
from mpcache.cli.output import next_step, show
from mpcache.figures import TITLES, figure_text
from mpcache.specs import Json


@click.command("export-onnx")
@click.argument("run")
@options.output("The file to write.  [default: RUN's name, .onnx]")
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
@options.as_json
def command(as_json: bool, **arguments: Any) -> None:
    """Write a run as one checked ONNX model.

    The file takes uint8 images and gives logits and probabilities. It is kept only if ONNX Runtime
    reproduces PyTorch on real images.

    \b
    Examples:
      mpcache export-onnx run -o model.onnx
      mpcache export-onnx run -o half.onnx --fp16 --device cuda
      mpcache export-onnx run -o small.onnx --int8
      mpcache export-onnx run --novelty --triton models
    """
    show(mpcache.export_onnx(**arguments), as_json, describe)


def describe(result: Json) -> Iterator[str]:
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
        before, after = (figure_text(check["metric"], check[kind]) for kind in ("float32", "int8"))
        yield (
            f"On {check['images']:,} validation images of {check['source']}, {TITLES[check['metric']]} is "
            f"{after} in int8, and {before} in float32."
        )
        yield "The file is made for ONNX Runtime's CPU provider. For CUDA and TensorRT, export with --fp16."
    data = f" and {result['external_data']}; keep them together" if result["external_data"] else ""
    yield f"Wrote {result['model']}{data}."
    if result["triton"]:
        yield f"Wrote the Triton model {result['triton']}. mpcache's configs have not been tried on a server."
    if result["head_only"]:
        yield next_step("eval", result["model"], "CACHE")
    else:
        yield next_step("predict", result["model"], "TABLE" if "input" in result else "IMAGE")
