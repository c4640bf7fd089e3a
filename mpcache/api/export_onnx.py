"""Run → ONNX file."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from mpcache.cache.reader import store_at
from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset
from mpcache.errors import MpcacheError
from mpcache.export.exporter import LOWEST_OPSET, export_run
from mpcache.export.metadata import external_data_path
from mpcache.export.servers import server_beside
from mpcache.export.targets import FOR_CPU, resolve_target
from mpcache.export.triton import MODEL, TRITON_MODEL, complete_model, copy_model, model_folder
from mpcache.model.accuracy_check import GIVE_IMAGES, AccuracyCheck
from mpcache.papers.benchmarks import open_source, source_of_run
from mpcache.runs.run import Run
from mpcache.runtime.files import StrPath, named_after
from mpcache.runtime.isolation import isolated
from mpcache.runtime.outputs import claim
from mpcache.runtime.progress import silenced
from mpcache.specs import Json


@isolated
def export_onnx(
    run: StrPath,
    output: StrPath | None = None,
    *,
    target: str | None = None,
    fp16: bool = False,
    int8: bool = False,
    validation: StrPath | None = None,
    head_only: bool = False,
    novelty: bool = False,
    serve: bool = False,
    triton: StrPath | None = None,
    opset: int = LOWEST_OPSET,
    device: str = "auto",
    force: bool = False,
) -> Json:
    """Write a run as one ONNX model, and keep it only if ONNX Runtime reproduces PyTorch.

    `target` is cpu, cuda or portable. It follows `device`, but `fp16` and `triton` imply cuda. With `serve`,
    a serve.py that needs no mpcache is written beside the model.
    An `int8` file is kept if it loses at most one point on the run's validation images, or on `validation`.
    With `triton`, the model goes into that model repository, and to `output` only if that is given.
    """
    if int8 and (fp16 or head_only):
        raise MpcacheError("--int8 shrinks the backbone, and cannot be combined with --fp16 or --head-only.")
    if validation and not int8:
        raise MpcacheError("--validation names the images on which --int8 is checked. Add --int8.")
    if serve and (head_only or (triton and not output)):
        raise MpcacheError("--serve is for a whole model in a file of its own. Give -o, and no --head-only.")
    target = resolve_target(target, device, implies_cuda=fp16 or triton is not None, int8=int8)
    stored = Run.load(Path(run))
    path = Path(output or named_after(Path(run), ".onnx"))
    export = partial(
        export_run,
        stored,
        find_dataset=partial(_training_dataset, stored),
        target=target,
        fp16=fp16,
        int8_check=_accuracy_check(stored, validation, device) if int8 else None,
        head_only=head_only,
        novelty=novelty,
        opset=opset,
        device=device,
        force=force,
    )
    folder = None if triton is None else model_folder(Path(triton), path)
    if folder and output and path.resolve().is_relative_to(folder.resolve()):
        raise MpcacheError(f"{path} lies inside the Triton model {folder}. Leave out -o.")
    with server_beside(path, stored, force) if serve else nullcontext() as server:
        if folder:
            result = _into_triton(export, folder, path if output else None, target == FOR_CPU, force)
        else:
            result = export(path) | {"triton": None}
    return result | {"server": server}


def _into_triton(
    export: Callable[[Path], Json], folder: Path, output: Path | None, on_cpu: bool, force: bool
) -> Json:
    with claim(folder, TRITON_MODEL, force) as repository, repository.replacement() as scratch:
        result = export(output or scratch / MODEL)
        if output:
            copy_model(output, scratch)
        complete_model(scratch, folder.name, on_cpu)
    if not output:
        result["model"] = str(folder / MODEL)
        if result["external_data"]:
            result["external_data"] = str(external_data_path(folder / MODEL))
    return result | {"triton": str(folder)}


def _training_dataset(run: Run) -> Dataset | None:
    found = source_of_run(run)
    if found is None:
        return None
    source, config = found
    try:
        with silenced():
            return store_at(source.path).read_catalog().dataset if source.is_cache else source.read(config)
    except (MpcacheError, OSError):  # it has become something else
        return None


def _accuracy_check(run: Run, validation: StrPath | None, device: str) -> AccuracyCheck:
    if run.tokenizer:
        raise MpcacheError("--int8 is for models of images. For a smaller model of text, use --fp16.")
    found = (open_source(validation, {}), SourceConfig()) if validation else source_of_run(run)
    if found is None:
        source = run.record.settings["source"]
        raise MpcacheError(
            f"--int8 is checked on the validation images of {source}, which is gone. {GIVE_IMAGES}"
        )
    return AccuracyCheck(run, *found, with_test=bool(validation), device=device)
