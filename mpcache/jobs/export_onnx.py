"""Run → ONNX file."""

from functools import partial
from pathlib import Path

from mpcache import files
from mpcache.errors import MpcacheError
from mpcache.export.exporter import LOWEST_OPSET, export_run
from mpcache.export.metadata import data_file_of
from mpcache.export.triton import MODEL, complete_model, copy_model, model_folder, require_room_for_model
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
    triton: StrPath | None = None,
    opset: int = LOWEST_OPSET,
    device: str = "auto",
    force: bool = False,
) -> Json:
    """Write a run as one ONNX model, and keep it only if ONNX Runtime reproduces PyTorch.

    An `int8` file is kept if it loses at most one point on the run's validation images, or on `validation`.
    With `triton`, the model goes into that model repository, and to `output` only if that is given.
    """
    if int8 and (fp16 or head_only):
        raise MpcacheError("--int8 shrinks the backbone, and cannot be combined with --fp16 or --head-only.")
    if validation and not int8:
        raise MpcacheError("--validation names the images on which --int8 is checked. Add --int8.")
    check = AccuracyCheck(Path(run), Path(validation) if validation else None, device) if int8 else None
    path = Path(output) if output else files.named_after(Path(run), ".onnx")
    export = partial(
        export_run,
        Path(run),
        fp16=fp16,
        int8_check=check,
        head_only=head_only,
        novelty=novelty,
        opset=opset,
        device=device,
        force=force,
    )
    if triton is None:
        return export(path) | {"triton": None}
    folder = model_folder(Path(triton), path)
    if output and path.resolve().is_relative_to(folder.resolve()):
        raise MpcacheError(f"{path} lies inside the Triton model {folder}. Leave out -o.")
    with files.sole_writer(folder):
        require_room_for_model(folder, force)
        with files.scratch_beside(folder) as scratch:
            result = export(path if output else scratch / MODEL)
            if output:
                copy_model(path, scratch)
            complete_model(scratch, folder.name, on_cpu=int8)
            files.publish(scratch, folder)
    if not output:
        data = result["external_data"] and str(data_file_of(folder / MODEL))
        result |= {"model": str(folder / MODEL), "external_data": data}
    return result | {"triton": str(folder)}
