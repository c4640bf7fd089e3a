"""python -m benchmarks: each figure beside its baseline, as a Markdown table."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import click
import torch

from benchmarks import extraction, pipeline, reading, scaling, serving, training, tuning
from benchmarks.harness import Bench
from benchmarks.sizes import SIZES
from benchmarks.synthetic import made_up_photos
from mpcache.api.demo import write_digits
from mpcache.runtime.devices import fastest_precision, resolve_device
from mpcache.runtime.host import keep_freed_memory

BENCHMARKS = {
    "probe": training.default_probe,
    "busy": training.busy_core,
    "epoch": training.cached_epoch,
    "batches": reading.warm_batches,
    "streaming": reading.larger_than_memory,
    "extract": extraction.steady_extraction,
    "pilot": extraction.framing_pilot,
    "pipeline": pipeline.free_backbone,
    "photos": pipeline.preparing_photos,
    "onnx": serving.exported_model,
    "int8": serving.int8_model,
    "profile": training.profile_step,
    "scaling": scaling.growth,
    "rows": scaling.many_rows,
    "tunings": tuning.live_steps,
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option(
    "--data", type=click.Path(exists=True, path_type=Path), help="train/ and test/; default: digits."
)
@click.option("--work", type=Path, help="Keep the caches here for the next time (6 GB).")
@click.option("--device", default="cpu")
@click.option("--repeats", type=int, help="Rounds of each measurement.  [default: 3]")
@click.option("--quick", is_flag=True, help="Toy sizes, which only show that every benchmark runs.")
@click.option("--sizes", "sizes_name", type=click.Choice(list(SIZES)), help="[default: by device]")
@click.option("--rows", type=Path, help="Also write the rows to this JSON file.")
def main(
    names: tuple[str, ...],
    data: Path | None,
    work: Path | None,
    device: str,
    repeats: int | None,
    quick: bool,
    sizes_name: str | None,
    rows: Path | None,
) -> None:
    keep_freed_memory()  # the baselines get mpcache's allocator setting too
    processor = resolve_device(device)
    on_gpu = processor.type == "cuda"
    sizes = SIZES["quick" if quick else sizes_name or ("gpu" if on_gpu else "cpu")]
    sizes = replace(sizes, repeats=repeats or sizes.repeats)
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # the system's temporary folder may be in RAM
        work = (work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        if data is None and sizes.made_up_images:
            data = made_up_photos(work / "made-up", sizes.made_up_images)
        elif data is None:
            write_digits(data := work / "digits")
        bench = Bench(data.resolve(), work, processor, sizes)
        hardware = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
        print(f"{hardware}; {fastest_precision(bench.device)}; torch {torch.__version__}; data: {data.name}.")
        print(f"Median (lowest to highest) of {sizes.repeats}.\n")
        print("| What | Unit | mpcache | Baseline | Times faster |\n|---|---|---|---|---|")
        try:
            for name in names or BENCHMARKS:
                BENCHMARKS[name](bench)
        finally:
            if rows:
                rows.write_text(json.dumps(bench.rows))


if __name__ == "__main__":
    main()
