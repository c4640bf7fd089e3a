"""Run → ONNX file."""

from pathlib import Path

from mpcache import files
from mpcache.export.exporter import LOWEST_OPSET, export_run
from mpcache.files import StrPath
from mpcache.isolation import isolated
from mpcache.specs import Json


@isolated
def export_onnx(
    run: StrPath,
    output: StrPath | None = None,
    *,
    fp16: bool = False,
    head_only: bool = False,
    opset: int = LOWEST_OPSET,
    device: str = "auto",
    force: bool = False,
) -> Json:
    """Write a run as one ONNX model, and keep it only if ONNX Runtime reproduces PyTorch."""
    path = Path(output) if output else files.named_after(Path(run), ".onnx")
    return export_run(
        Path(run), path, fp16=fp16, head_only=head_only, opset=opset, device=device, force=force
    )
