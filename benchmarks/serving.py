"""The exported model against the same model in PyTorch."""

import time
from collections.abc import Callable

import numpy as np
import torch

import mpcache
from benchmarks.harness import Bench
from mpcache.export.graph import ExportedModel
from mpcache.export.runtime import CUDA, OnnxModel, listed_providers
from mpcache.runs.restoring import restore_features, restore_head
from mpcache.runs.run import Run

SETTLING_SECONDS = 0.5  # each runtime's idle threads spin for a while, which would slow the other


def exported_model(bench: Bench) -> None:
    folder, path = bench.work / "served", bench.work / "served.onnx"
    mpcache.probe(bench.cache, folder, epochs=1, device=str(bench.device), force=True)
    device = str(bench.device) if CUDA in listed_providers() else "cpu"  # PyTorch follows, to stay comparable
    mpcache.export_onnx(folder, path, device=device, force=True)
    run, exported = Run.load(folder), OnnxModel(path, device)
    eager = ExportedModel(restore_features(run), restore_head(run), run.task).to(device)

    def compare(batch: int) -> None:
        pixels = run.samples[np.arange(batch) % len(run.samples)]
        calls = max(1, bench.sizes.served_images // batch)

        def milliseconds(call: Callable[[], object]) -> float:
            time.sleep(SETTLING_SECONDS)
            call()
            return 1000 * bench.seconds(lambda: [call() for _ in range(calls)]) / calls

        with torch.inference_mode():
            figures = bench.in_turns(
                lambda: milliseconds(lambda: exported.run({"images": pixels})),
                lambda: milliseconds(lambda: eager(torch.from_numpy(pixels).to(device))[1].cpu()),
            )
        bench.row(f"The exported model at batch {batch}, on {device}", "ms", *figures)

    compare(1)
    compare(32)
