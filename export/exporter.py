"""Exporting a run: build its model, write the graph, check it, and only then publish the file."""

import time
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from mpcache import files
from mpcache.errors import MpcacheError, require_at_least
from mpcache.export.graph import ExportedModel, FromTokenIds, save_graph, trace_graph
from mpcache.export.int8_graph import quantise
from mpcache.export.metadata import FEATURES, IMAGES, TEXT, Metadata, data_file_of
from mpcache.export.recognition import has_data_file, is_exported_model
from mpcache.export.runtime import require_device
from mpcache.export.streamlining import streamline
from mpcache.export.verification import Reference, check_export, check_images, check_texts
from mpcache.figures import blocks_text
from mpcache.overwriting import require_replaceable
from mpcache.progress import log
from mpcache.runs.restoring import restore_features, restore_head, restore_novelty
from mpcache.runs.run import Run
from mpcache.specs import Json

LOWEST_OPSET = 18


class Int8Check(Protocol):
    def calibration_images(self) -> np.ndarray: ...

    def __call__(self, exported: Path) -> Json:
        """Return the file's accuracy, or raise an error if it has lost too much."""
        ...


def export_run(
    run: Path,
    path: Path,
    *,
    fp16: bool = False,
    int8_check: Int8Check | None = None,
    head_only: bool = False,
    novelty: bool = False,
    opset: int = LOWEST_OPSET,
    device: str,
    force: bool,
) -> Json:
    started = time.perf_counter()
    require_at_least(LOWEST_OPSET, opset=opset)
    require_device(device)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise MpcacheError(f"{path} cannot be the model: give -o the name of a file that ends in .onnx.")
    stored = Run.load(run)
    if head_only and stored.tokenizer:
        raise MpcacheError("--head-only is for cached features, and text is not cached. Leave it out.")
    if head_only and stored.tuning:
        raise MpcacheError(
            f"{run} tunes its backbone, so no frozen one gives the features that its head needs. "
            "Leave out --head-only."
        )
    if head_only and stored.blocks:
        raise MpcacheError(
            f"{run} reads {blocks_text(stored.blocks)}, and a head alone takes the last block's features. "
            "Leave out --head-only, or probe with --blocks set to the last block."
        )
    if novelty and not stored.novelty:
        raise MpcacheError(
            f"{run} has no novelty score: it is from an earlier release, or had too few images. "
            "Train it again, or leave out --novelty."
        )
    with files.sole_writer(path):
        require_replaceable(path, force, "a model", is_exported_model)
        require_replaceable(data_file_of(path), force, "a file of weights", lambda _: has_data_file(path))
        backbone = restore_features(stored)
        backbone = FromTokenIds(backbone) if stored.tokenizer else backbone
        inputs = _inputs_for_check(stored, backbone, head_only)
        model = ExportedModel(
            None if head_only else backbone,
            restore_head(stored),
            stored.task,
            restore_novelty(stored) if novelty else None,
        )
        metadata = Metadata(
            classes=stored.classes,
            backbone=stored.backbone,
            head=stored.head,
            reads_tokens=model.head.head.reads_tokens,
            task=stored.task,
            tuning=stored.tuning,
            has_novelty=novelty,
            tokenizer=stored.tokenizer,
        )
        reference = Reference.of(model, inputs)
        streamline(model, with_convolutions=not (fp16 or int8_check))
        with files.scratch_beside(path) as scratch:
            log.info("Exporting the graph.")
            graph = trace_graph(model.in_half_precision() if fp16 else model, inputs, metadata, opset)
            if int8_check:
                quantise(graph, int8_check.calibration_images(), scratch)
            save_graph(graph, scratch)
            log.info("Checking it in ONNX Runtime.")
            weights = "int8" if int8_check else "float16" if fp16 else "float32"
            check = check_export(scratch, reference, weights=weights, device=device)
            check["accuracy"] = int8_check(scratch) if int8_check else None
            is_split = _publish(scratch, path)
    return {
        "model": str(path),
        "external_data": str(data_file_of(path)) if is_split else None,
        "task": stored.task.name,
        "head_only": head_only,
        **({"input": "text"} if stored.tokenizer else {}),
        **check,
        "seconds": time.perf_counter() - started,
    }


def _inputs_for_check(run: Run, backbone: torch.nn.Module, head_only: bool) -> dict[str, torch.Tensor]:
    if run.tokenizer:
        names, values = TEXT, torch.from_numpy(check_texts(run.samples, run.tokenizer)).unbind(dim=1)
    else:
        images = torch.from_numpy(check_images(run.samples, run.backbone.preprocessing))
        if not head_only:
            return {IMAGES: images}
        names, values = FEATURES, backbone(images)
    return {name: one.contiguous() for name, one in zip(names, values, strict=True)}


def _publish(scratch: Path, path: Path) -> bool:
    is_split = data_file_of(scratch).exists()
    if is_split:
        path.unlink(missing_ok=True)  # the old graph must never meet the new weights
        files.publish(data_file_of(scratch), data_file_of(path))
    files.publish(scratch, path)
    if not is_split:
        data_file_of(path).unlink(missing_ok=True)
    return is_split
