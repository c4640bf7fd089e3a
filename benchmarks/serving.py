"""Exporting, and the exported file in a default session of ONNX Runtime."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import mpcache
from benchmarks.harness import Bench, command_result
from mpcache.export.graph import ExportedModel
from mpcache.export.runtime import CPU, CUDA, listed_providers, onnxruntime
from mpcache.runs.restoring import restore_features, restore_head
from mpcache.runs.run import Run

SETTLING_SECONDS = 0.3  # each runtime's idle threads spin for a while, which would slow the other
BATCH_SIZES = (1, 8)

Model = Callable[[np.ndarray], object]


def exported_model(bench: Bench) -> None:
    device = str(bench.device) if CUDA in listed_providers() else "cpu"  # PyTorch follows, to stay comparable
    folder = _trained(bench)
    path = bench.work / "served.onnx"

    def export() -> float:
        return bench.seconds(lambda: command_result("export-onnx", folder, output=path, device=device))

    bench.row("`export-onnx`, with start-up and its check", "s", *bench.in_turns(export))
    run = Run.load(folder)
    model = ExportedModel(restore_features(run), restore_head(run), run.task).to(device)

    @torch.inference_mode()
    def eager(pixels: np.ndarray) -> object:
        return model(torch.from_numpy(pixels).to(device))[-1].cpu()

    _compare(bench, f"The exported model against PyTorch on {device}", run, _served(path, device), eager)


def int8_model(bench: Bench) -> None:
    folder = _trained(bench)
    paths = [bench.work / "int8.onnx", bench.work / "served.onnx"]
    check = mpcache.export_onnx(folder, paths[0], int8=True, device="cpu", force=True)["accuracy"]
    mpcache.export_onnx(folder, paths[1], device="cpu", force=True)
    _compare(bench, "`--int8` against float32 on cpu", Run.load(folder), *(_served(p, "cpu") for p in paths))
    bench.row("Its size", "MB", *([path.stat().st_size / 1e6] for path in paths))
    for kind in ("int8", "float32"):
        bench.row(f"Validation top-1 in {kind}", "%", [100 * check[kind]])


def _trained(bench: Bench) -> Path:
    mpcache.probe(bench.cache, folder := bench.work / "served", device=str(bench.device), force=True)
    return folder


def _served(path: Path, device: str) -> Model:
    session = onnxruntime.InferenceSession(path, providers=[CPU if device == "cpu" else CUDA])
    if device != "cpu" and session.get_providers()[0] != CUDA:
        raise RuntimeError("ONNX Runtime's CUDA provider does not start.")
    return lambda pixels: session.run(None, {"images": pixels})


def _compare(bench: Bench, title: str, run: Run, *models: Model) -> None:
    def milliseconds(model: Model, batch: int) -> float:
        shape = (batch, *run.backbone.preprocessing.shape)
        pixels = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
        calls = max(1, bench.sizes.served_images // batch)
        time.sleep(SETTLING_SECONDS)
        model(pixels)
        return 1000 * bench.seconds(lambda: [model(pixels) for _ in range(calls)]) / calls

    for batch in BATCH_SIZES:
        figures = bench.in_turns(*(partial(milliseconds, model, batch) for model in models))
        bench.row(f"{title}, batch {batch}", "ms", *figures)
