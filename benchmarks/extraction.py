"""Files to cache, against the bare backbone and against the usual script."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import timm.data
import torch
from PIL import Image

import mpcache
from benchmarks.harness import SUFFIX, Bench, build_backbone
from benchmarks.synthetic import distinct_copies
from mpcache.cache.rows import RowFiles
from mpcache.data.images.workers import default_workers
from mpcache.extraction import extractor
from mpcache.runtime.devices import backbone_batch_size, computing_in, fastest_precision
from mpcache.specs import Json


class Files(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], side: int) -> None:
        self.paths = paths
        self.transform = timm.data.create_transform(side, interpolation="bicubic")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


def steady_extraction(bench: Bench) -> None:
    """Each rate runs from the end of the first batch to the end of the last."""
    device = bench.device
    on_gpu = bench.device.type == "cuda"
    options = bench.sizes.extraction_backbone
    batch = backbone_batch_size(device)
    table, paths = distinct_copies(bench, batch * bench.sizes.extraction_batches)
    backbone = build_backbone(options).to(device)
    name = backbone.spec.name
    side = backbone.spec.preprocessing.shape[0]
    precision = fastest_precision(device) if on_gpu else "fp32"

    def ours() -> float:
        commits: list[tuple[float, int]] = []
        commit = RowFiles.commit

        def timed(row_files: RowFiles, blocks: list, map_all: Any) -> None:
            # The first batch is committed alone, since it starts the clock.
            for group in [blocks] if commits else filter(None, [blocks[:1], blocks[1:]]):
                commit(row_files, group, map_all)
                commits.append((time.perf_counter(), sum(len(rows) for rows, _ in group)))

        with mock.patch.object(RowFiles, "commit", timed):
            cache = bench.work / f"steady{SUFFIX}"
            mpcache.extract(
                table,
                cache,
                device=str(device),
                precision=precision,
                force=True,
                val_fraction=0,
                **options,
            )
        return sum(count for _, count in commits[1:]) / (commits[-1][0] - commits[0][0])

    @torch.inference_mode()
    def bare() -> float:
        pixels = torch.randn(batch, 3, side, side, device=device)
        batches = len(paths) // batch - 1
        with computing_in(precision, device) if on_gpu else nullcontext():
            backbone.model.forward_features(pixels)
            seconds = bench.seconds(
                lambda: [backbone.model.forward_features(pixels).ndim for _ in range(batches)]
            )
        return batches * batch / seconds

    @torch.inference_mode()
    def usual() -> float:
        workers = default_workers(on_gpu)
        kept = []
        ends = []
        for pixels in torch.utils.data.DataLoader(
            Files(paths, side), batch, num_workers=workers, pin_memory=on_gpu
        ):
            kept.append(backbone.model.forward_features(pixels.to(device)).half().cpu())
            ends.append(time.perf_counter())
        return (len(paths) - batch) / (ends[-1] - ends[0])

    extracting, forward, script = bench.in_turns(ours, bare, usual)
    bench.row(
        f"`extract` against the bare forward pass, {name} in {precision}", "images/s", extracting, forward
    )
    bench.row("`extract` against a timm and DataLoader loop in float32", "images/s", extracting, script)


def framing_pilot(bench: Bench) -> None:
    """The pilot's time beside the rest of the same extraction."""
    choose_settings = extractor.choose_settings
    pilots = []

    def timed(*arguments: Any) -> Json:
        started = time.perf_counter()
        chosen = choose_settings(*arguments)
        pilots.append(time.perf_counter() - started)
        return chosen

    def fraction() -> float:
        cache = bench.work / f"piloted{SUFFIX}"
        with mock.patch.object(extractor, "choose_settings", timed):
            result = mpcache.extract(
                bench.data, cache, device=str(bench.device), force=True, **bench.sizes.backbone
            )
        return 100 * pilots[-1] / (result["seconds"] - pilots[-1])

    bench.row("The framing pilot, on top of `extract`", "%", *bench.in_turns(fraction))
