"""The exported model against the same model in PyTorch."""

import time

import numpy as np
import torch

import mpcache
from benchmarks.harness import Bench, row
from mpcache.backbones.loading import restore_backbone
from mpcache.export.graph import Deployed
from mpcache.export.runtime import OnnxModel
from mpcache.training.restoring import restore_head
from mpcache.training.runs import Run

SETTLING_SECONDS = 0.5  # each runtime's idle threads spin for a while, which would slow the other


def exported_model(bench: Bench) -> None:
    device, folder, path = str(bench.device), bench.work / "served", bench.work / "served.onnx"
    mpcache.probe(bench.cache, folder, epochs=1, device=device, force=True)
    mpcache.export_onnx(folder, path, device=device, force=True)
    run, exported = Run.load(folder), OnnxModel(path, device)
    eager = Deployed(restore_backbone(run.backbone, None), restore_head(run)).to(bench.device)

    def compare(batch: int) -> None:
        pixels = run.samples[np.arange(batch) % len(run.samples)]
        calls = max(1, (320 if bench.device.type == "cuda" else 16) // batch)

        def milliseconds(call) -> float:
            time.sleep(SETTLING_SECONDS)
            call()
            return 1000 * bench.seconds(lambda: [call() for _ in range(calls)]) / calls

        with torch.inference_mode():
            figures = bench.in_turns(
                lambda: milliseconds(lambda: exported.run({"images": pixels})),
                lambda: milliseconds(lambda: eager(torch.from_numpy(pixels).to(bench.device))[1].cpu()),
            )
        row(f"The exported model at batch {batch}", "ms", *figures)

    compare(1)
    compare(32)
