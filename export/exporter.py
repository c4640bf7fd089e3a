"""Exporting a run: build its model, write the graph, check it, and only then publish the file."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx

from mpcache.data.dataset import Dataset
from mpcache.errors import MpcacheError, require_at_least
from mpcache.export.graph import ExportedModel, save_graph, trace_graph
from mpcache.export.int8 import quantise
from mpcache.export.metadata import Metadata, external_data_path
from mpcache.export.runtime import require_device
from mpcache.export.streamlining import streamline
from mpcache.export.verification import Reference, check_export, inputs_for
from mpcache.runs.restoring import restore_features, restore_head, restore_novelty
from mpcache.runs.run import Run
from mpcache.runtime import files
from mpcache.runtime.devices import fits_float16
from mpcache.runtime.display import blocks_text
from mpcache.runtime.outputs import DIGEST_NAME, FileKind, InspectedKind, claim
from mpcache.runtime.progress import log
from mpcache.specs import Json

LOWEST_OPSET = 18


def _digest_entry(digest: str) -> bytes:
    """A protobuf message may be appended to another, which here adds one entry to the metadata."""
    entry = onnx.StringStringEntryProto(key=DIGEST_NAME, value=json.dumps(digest))
    return onnx.ModelProto(metadata_props=[entry]).SerializeToString()


ONNX_FILE = FileKind("a model", b"mpcache_version", _digest_entry)


class Int8Check(Protocol):
    def calibration_images(self) -> np.ndarray: ...

    def __call__(self, exported: Path) -> Json:
        """Return the file's accuracy, or raise an error if it has lost too much."""


def export_run(
    run: Run,
    path: Path,
    find_dataset: Callable[[], Dataset | None],
    *,
    target: str,
    fp16: bool = False,
    int8_check: Int8Check | None = None,
    head_only: bool = False,
    novelty: bool = False,
    opset: int = LOWEST_OPSET,
    device: str,
    force: bool = False,
) -> Json:
    """The check reads a few samples of the dataset that `find_dataset` gives, if there still is one."""
    started = time.perf_counter()
    require_at_least(LOWEST_OPSET, opset=opset)
    require_device(device)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise MpcacheError(f"{path} cannot be the model: give -o the name of a file that ends in .onnx.")
    _require_exportable(run, head_only, novelty)
    weights_file = InspectedKind("a file of weights", lambda data: [] if _refers_to(path, data) else None)

    with claim(path, ONNX_FILE, force) as output, claim(external_data_path(path), weights_file, force):
        backbone = restore_features(run)
        inputs = inputs_for(run, find_dataset(), backbone, head_only)
        head = restore_head(run)
        scorer = restore_novelty(run) if novelty else None
        model = ExportedModel(None if head_only else backbone, head, run.task, scorer)
        metadata = Metadata.of_run(run, head.head.reads_tokens, has_novelty=novelty)
        reference = Reference.of(model, inputs)
        # The CPU provider computes a float16 graph in float32, so the check cannot see an overflow there.
        if fp16 and not head_only and not fits_float16(model, *inputs.values()):
            raise MpcacheError(f"The values in {run.backbone.name} overflow float16. Export without --fp16.")
        streamline(model, target, is_float32=not (fp16 or int8_check))
        with output.replacement() as scratch:
            log.info("Exporting the graph.")
            graph = trace_graph(model.in_half_precision() if fp16 else model, inputs, metadata, opset, target)
            if int8_check:
                quantise(graph, int8_check.calibration_images(), scratch)
            save_graph(graph, scratch)
            log.info("Checking it in ONNX Runtime.")
            weights = "float16" if fp16 else "float32"
            check = check_export(scratch, reference, weights="int8" if int8_check else weights, device=device)
            check["accuracy"] = int8_check(scratch) if int8_check else None
            is_split = external_data_path(scratch).exists()
            if is_split:
                output.check()
                path.unlink(missing_ok=True)  # the old graph must never meet the new weights
                files.publish(external_data_path(scratch), external_data_path(path))
        if not is_split:
            external_data_path(path).unlink(missing_ok=True)
    return {
        "model": str(path),
        "external_data": str(external_data_path(path)) if is_split else None,
        "task": run.task.name,
        "head_only": head_only,
        "target": target,
        **({"input": "text"} if run.tokenizer else {}),
        **check,
        "seconds": time.perf_counter() - started,
    }


def _require_exportable(run: Run, head_only: bool, novelty: bool) -> None:
    if head_only and run.tokenizer:
        raise MpcacheError("--head-only is for cached features, and text is not cached. Leave it out.")
    if head_only and run.tuning:
        raise MpcacheError(
            f"{run.path} tunes its backbone, so no frozen one gives the features that its head needs. "
            "Leave out --head-only."
        )
    if head_only and run.blocks:
        raise MpcacheError(
            f"{run.path} reads {blocks_text(run.blocks)}, and a head alone takes the last block's features. "
            "Leave out --head-only, or probe with --blocks set to the last block."
        )
    if novelty and not run.novelty:
        raise MpcacheError(
            f"{run.path} has no novelty score: it is from an earlier release, or had too few images. "
            "Train it again, or leave out --novelty."
        )


def _refers_to(model: Path, data: Path) -> bool:
    return model.is_file() and data.name.encode() in model.read_bytes()
