"""Run → ONNX file."""

from pathlib import Path

from mpcache import files
from mpcache.errors import MpcacheError
from mpcache.export.exporter import LOWEST_OPSET, export_run
from mpcache.files import StrPath
from mpcache.inference.accuracy_check import AccuracyCheck
from mpcache.isolation import isolated
from mpcache.specs import Json


@isolated
def export_onnx(
    run: StrPath,
    output: StrPath | None = None,
    *,
    fp16: bool = False,
    int8: bool = False,
    validation: StrPath | None = None,
    head_only: bool = False,
    novelty: bool = False,
    opset: int = LOWEST_OPSET,
    device: str = "auto",
    force: bool = False,
) -> Json:
    """Write a run as one ONNX model, and keep it only if ONNX Runtime reproduces PyTorch.

    An `int8` file is kept if it loses at most one point on the run's validation images, or on `validation`.
    """
    if int8 and (fp16 or head_only):
        raise MpcacheError("--int8 shrinks the backbone, and cannot be combined with --fp16 or --head-only.")
    if validation and not int8:
        raise MpcacheError("--validation names the images on which --int8 is checked. Add --int8.")
    check = AccuracyCheck(Path(run), Path(validation) if validation else None, device) if int8 else None
    path = Path(output) if output else files.named_after(Path(run), ".onnx")
    return export_run(
        Path(run),
        path,
        fp16=fp16,
        int8_check=check,
        head_only=head_only,
        novelty=novelty,
        opset=opset,
        device=device,
        force=force,
    )
