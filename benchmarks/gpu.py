"""python -m benchmarks.gpu: check the whole GPU path from a checkout, and write one JSON report.

It runs the commands, the CUDA tests and the benchmarks, the most valuable first. It uses random weights and
made-up images, so it needs no network. Each step is a process with a time limit, because one CUDA error
spoils all later calls. The exit status is 1 if a step failed, and 2 if anything was skipped.
"""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import click
import psutil
import torch

from benchmarks.__main__ import BENCHMARKS
from benchmarks.harness import SUFFIX, mpcache_command
from benchmarks.sizes import SIZES
from benchmarks.synthetic import made_up_photos
from mpcache.specs import Json

CHECKOUT = Path(__file__).resolve().parents[1]
WITHOUT = {
    "zarr": "Zarr caches: zarr is not installed, so HDF5 is used.",
    "imagecodecs": "16-bit PNG and JPEG 2000 images: imagecodecs is not installed. No step needs them.",
}
WITHOUT_CUDA_PROVIDER = (
    "ONNX Runtime on the GPU: onnxruntime-gpu is not installed, so its CPU provider is used."
)
PACKAGES = ("torch", "timm", "onnxruntime", "onnxruntime-gpu", "h5py", *WITHOUT)
# These limits keep one step that hangs from using up the time of the others.
COMMAND_SECONDS = 120
FIT_SECONDS = 75
TEST_SECONDS = 180
BENCHMARK_SECONDS = 120
LEAST_ACCURACY = 0.9  # on five classes that differ in colour
OUTPUT_KEPT = 6000


class Check:
    def __init__(self, device: str, sizes: str, work: Path, report_path: Path, seconds: float) -> None:
        self.device = device
        self.sizes = sizes
        self.work = work
        self.report_path = report_path
        self.started = time.monotonic()
        self.seconds = seconds
        self.has_runtime = find_spec("onnxruntime") is not None
        self.steps: list[Json] = []
        self.skipped = [text for name, text in WITHOUT.items() if not find_spec(name)]
        self.runtime_device = device if self._has_cuda_provider() else "cpu"
        if self.has_runtime and not self._has_cuda_provider():
            self.skipped.append(WITHOUT_CUDA_PROVIDER)

    @property
    def has_failed(self) -> bool:
        return any(step["status"] == "failed" for step in self.steps)

    def commands(self) -> None:
        sizes = SIZES[self.sizes]
        photos = made_up_photos(self.work / "made-up", sizes.made_up_images or 0)
        cache = self.work / f"blocks{SUFFIX}"
        run = self.work / "run"
        on_device: Json = {"device": self.device}
        backbone = sizes.backbone
        block = sizes.middle_block
        self._command("extract", photos, output=cache, blocks=block, **on_device, **backbone)
        self._command("probe", cache, output=run, **on_device)
        self._export(run, "cuda", photos)
        if self.has_runtime and self.runtime_device == self.device:
            self._command("fit", cache, output="fit", time_limit=FIT_SECONDS, **on_device)
        else:  # it leaves the device to mpcache, and the export then falls back to the CPU
            self._command("fit", cache, output="fit", time_limit=FIT_SECONDS)
        tuned: Json = {"tune": "lora", "from_block": block, "epochs": 2}
        self._command("probe", cache, title="tuning from a block", output="tuned", **tuned, **on_device)
        self._command(
            "probe", cache, title="ridge on a block", output="ridge", head="ridge", blocks=block, **on_device
        )
        self._text()
        self._command("audit", cache, output="audit", **on_device)
        image = next(photos.glob("test/*/*"))
        self._command("predict", "tuned", image, title="explaining", explain="maps", **on_device)
        for target in ("portable", "cpu"):
            self._export(run, target, photos)

    def _export(self, run: Path, target: str, photos: Path) -> None:
        if not self.has_runtime:
            self._skip(f"export for {target}", "onnxruntime is not installed")
            return
        model = f"{target}.onnx"
        options: Json = {"output": model, "target": target, "device": self.runtime_device}
        self._command("export-onnx", run, title=f"export for {target}", **options)
        if target == "cuda":
            self._command("eval", model, photos / "test", device=self.runtime_device)

    def _text(self) -> None:
        if not find_spec("transformers"):
            self._skip("text", "transformers is not installed")
            return
        from benchmarks import tiny_text

        encoder = tiny_text.checkpoint(self.work / "bert", "bert")
        texts = tiny_text.topics(self.work / "topics", train=400)
        options: Json = {"backbone": encoder, "tune": "full", "lr": 0.001, "device": self.device}
        self._command("probe", texts, title="text", output="text", **options)

    def tests(self) -> None:
        if not find_spec("pytest"):
            self._skip("CUDA tests", "pytest is not installed")
            return
        results = self.work / "tests.xml"
        files = [
            path for path in sorted(CHECKOUT.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()
        ]
        words = [
            "-m",
            "pytest",
            "-q",
            "-m",
            "cuda",
            "-p",
            "no:cacheprovider",
            f"--junitxml={results}",
            *files,
        ]
        if find_spec("xdist"):
            words += ["-n", "auto", "--maxprocesses", "4"]
        step, _ = self._run("CUDA tests", [sys.executable, *map(str, words)], TEST_SECONDS)
        if results.exists():
            step["tests"] = [_outcome(case) for case in ElementTree.parse(results).iter("testcase")]
            self.skipped += [
                f"{t['name']}: {t['message']}" for t in step["tests"] if t["status"] == "skipped"
            ]
        self._finish(step)

    def benchmark(self, name: str) -> None:
        if name in ("onnx", "int8") and not self.has_runtime:
            self._skip(f"benchmark {name}", "onnxruntime is not installed")
            return
        rows = self.work / f"{name}.json"
        words = [name, "--sizes", self.sizes, "--device", self.device, "--work", self.work, "--rows", rows]
        command = [sys.executable, "-m", "benchmarks", *map(str, words)]
        step, _ = self._run(f"benchmark {name}", command, BENCHMARK_SECONDS)
        self._finish(step | {"rows": json.loads(rows.read_text()) if rows.exists() else []})

    def _command(self, name: str, *words: object, title: str = "", **options: object) -> None:
        command = mpcache_command(name, *words, "--json", **options)
        step, stdout = self._run(title or f"mpcache {name}", command, COMMAND_SECONDS)
        if step["status"] == "passed":
            step["result"] = json.loads(stdout)
            if "metrics" in step["result"] and step["result"]["metrics"]["test"]["top1"] < LEAST_ACCURACY:
                step |= {"status": "failed", "output": f"Test top-1 is below {LEAST_ACCURACY:.0%}."}
        self._finish(step)

    def _run(self, name: str, command: list[str], limit: float) -> tuple[Json, str]:
        """The step's entry in the report, and its standard output."""
        started = time.monotonic()
        limit = min(limit, self.started + self.seconds - started)
        if limit <= 0:
            return {"name": name, "status": "skipped", "reason": "--time-limit was reached"}, ""
        paths = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "MPCACHE_TEST_DEVICE": self.device}
        process = psutil.Popen(
            command, cwd=self.work, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        ending = ""
        try:
            outputs = process.communicate(timeout=limit)
        except subprocess.TimeoutExpired:
            for member in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            outputs = process.communicate()
            ending = f"\nStopped after {limit:.0f} s."
        stdout, stderr = (output.decode(errors="replace") for output in outputs)
        step: Json = {"name": name, "status": "passed", "seconds": round(time.monotonic() - started, 1)}
        if process.returncode:
            step |= {"status": "failed", "output": (stdout + stderr + ending)[-OUTPUT_KEPT:]}
        return step, stdout

    def _skip(self, name: str, reason: str) -> None:
        self._finish({"name": name, "status": "skipped", "reason": reason})

    def _finish(self, step: Json) -> None:
        """The report is written after every step, so that a check which is cut short leaves one."""
        self.steps.append(step)
        if step["status"] == "skipped":
            self.skipped.append(f"{step['name']}: {step['reason']}.")
        print(f"{step['status']:<8}{step['name']}", step.get("output", ""), flush=True)
        report = {
            "ok": not (self.has_failed or self.skipped),
            "device": self.device,
            "hardware": _hardware(self.device),
            "versions": {
                name: found.version for name in PACKAGES for found in metadata.distributions(name=name)
            },
            "seconds": round(time.monotonic() - self.started, 1),
            "skipped": self.skipped,
            "steps": self.steps,
        }
        self.report_path.write_text(json.dumps(report, indent=2) + "\n")

    def _has_cuda_provider(self) -> bool:
        if not self.has_runtime:
            return False
        from mpcache.export import runtime

        return runtime.CUDA in runtime.listed_providers()


def _outcome(case: ElementTree.Element) -> Json:
    for tag, status in (("failure", "failed"), ("error", "failed"), ("skipped", "skipped")):
        if (found := case.find(tag)) is not None:
            text = found.get("message") if tag == "skipped" else found.text
            return {"name": case.get("name"), "status": status, "message": (text or "")[-OUTPUT_KEPT:]}
    return {"name": case.get("name"), "status": "passed"}


def _hardware(device: str) -> str:
    return f"{platform.machine()} CPU" if device == "cpu" else torch.cuda.get_device_name(device)


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True, help="cpu rehearses the check at toy sizes.")
@click.option("-o", "--output", type=Path, default="gpu-report.json", show_default=True)
@click.option("--time-limit", default=540, show_default=True, help="Seconds for the whole check.")
def main(device: str, output: Path, time_limit: int) -> None:
    if device != "cpu" and not torch.cuda.is_available():
        raise click.ClickException("PyTorch finds no CUDA GPU. To rehearse the check, give --device cpu.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=".") as work:  # the system's temporary folder may be in RAM
        check = Check(
            device, "quick" if device == "cpu" else "gpu-check", Path(work).resolve(), output, time_limit
        )
        check.commands()
        check.tests()
        for name in BENCHMARKS:
            if name != "rows":  # it measures the host alone
                check.benchmark(name)
    print(*(f"Skipped: {text}" for text in check.skipped), f"Wrote {output}.", sep="\n")
    if check.has_failed:
        sys.exit(1)
    sys.exit(2 if check.skipped else 0)


if __name__ == "__main__":
    main()
