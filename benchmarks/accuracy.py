"""Test accuracy of the linear probe, `probe` and `fit`: python -m benchmarks.accuracy DATA...

Each source needs class labels and a test split. `probe` is the mean of three seeds. `fit` runs once, as a
command, and its figures are those of the exported file. `--only compact` compares that storage with float16.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mpcache
from mpcache.report.cells import model_name
from mpcache.specs import Json, size_text

SEEDS = (0, 1, 2)
PROBE_COLUMNS = ["Linear", "`probe`"]
COMPACT_COLUMNS = ["float16", "compact", "Times smaller", "Training seconds, as a fraction"]
FIT_COLUMNS = ["`fit`", "Seconds", "Backbone", "Model"]


def cell(results: list[Json]) -> str:
    """Top-1, with balanced accuracy in brackets."""
    tests = [result["metrics"]["test"] for result in results]
    top1 = statistics.mean(metrics["top1"] for metrics in tests)
    balanced = statistics.mean(metrics["balanced_accuracy"] for metrics in tests)
    return f"{100 * top1:.1f} ({100 * balanced:.1f})"


def probe_cells(data: Path, size: int | None, work: Path) -> list[str]:
    cache = work / f"{data.name}.zarr"
    mpcache.extract(data, cache, img_size=size)
    linear = mpcache.probe(cache, work / "run", head="linear", force=True)  # it has no randomness
    runs = [mpcache.probe(cache, work / "run", seed=seed, force=True) for seed in SEEDS]
    return [cell([linear]), cell(runs)]


def compact_cells(data: Path, size: int | None, work: Path) -> list[str]:
    caches = [work / f"{data.name}.zarr", work / f"{data.name}-compact.zarr"]
    mpcache.extract(data, caches[0], img_size=size)
    mpcache.extract(data, caches[1], like=caches[0], dtype="compact")
    turns = [
        [mpcache.probe(cache, work / "run", seed=seed, force=True) for cache in caches] for seed in SEEDS
    ]
    whole, compact = (list(runs) for runs in zip(*turns, strict=True))
    sizes = [mpcache.info(cache)["bytes"] for cache in caches]
    seconds = [sum(run["seconds"]["train"] for run in runs) for runs in (whole, compact)]
    return [cell(whole), cell(compact), f"{sizes[0] / sizes[1]:.1f}", f"{seconds[1] / seconds[0]:.2f}"]


def fit_cells(data: Path, size: int | None, limit: float | None, work: Path) -> list[str]:
    folder = work / f"{data.name}-fit"
    command = [sys.executable, "-m", "mpcache", "fit", str(data), "-o", str(folder), "--force", "--json"]
    command += ["--img-size", str(size)] if size else []
    command += ["--time-limit", str(limit)] if limit else []
    started = time.perf_counter()
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    seconds = time.perf_counter() - started
    served = mpcache.evaluate(result["model"], data, split="test")
    if abs(served["metrics"]["test"]["top1"] - result["metrics"]["test"]["top1"]) > 0.005:
        raise SystemExit(f"The exported file gives {cell([served])}, and its run {cell([result])}.")
    backbone = mpcache.info(folder)["backbone"]
    name = f"{backbone['name']} at {size_text(backbone['preprocessing']['crop'])}"
    members = result["best"]["members"] or [model_name(result["best"])]
    return [cell([served]), f"{seconds:.0f}", name, ", ".join(members)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--img-size", type=int)
    parser.add_argument("--time-limit", type=float, help="for fit")
    parser.add_argument("--only", choices=["probe", "fit", "compact"])
    parser.add_argument("--work", type=Path, help="a folder that keeps the caches and the fits")
    arguments = parser.parse_args()
    parts = [arguments.only] if arguments.only else ["probe", "fit"]
    titles = {"probe": PROBE_COLUMNS, "fit": FIT_COLUMNS, "compact": COMPACT_COLUMNS}
    columns = ["Dataset", *(title for part in parts for title in titles[part])]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as scratch:
        work = arguments.work or Path(scratch)
        for data in arguments.data:
            cells = [data.name]
            if "probe" in parts:
                cells += probe_cells(data, arguments.img_size, work)
            if "compact" in parts:
                cells += compact_cells(data, arguments.img_size, work)
            if "fit" in parts:
                cells += fit_cells(data, arguments.img_size, arguments.time_limit, work)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
