"""What the benchmarks share: their settings, a clock, and the table's rows."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import torch

import mpcache
from benchmarks.sizes import Sizes
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import BackboneConfig
from mpcache.errors import flag
from mpcache.specs import Json

# Zarr is the default format, but the GPU check must also run where it is not installed.
FORMATS = {"Zarr": ".zarr", "HDF5": ".h5"} if find_spec("zarr") else {"HDF5": ".h5"}
SUFFIX = next(iter(FORMATS.values()))


@dataclass
class Bench:
    data: Path
    work: Path
    device: torch.device
    sizes: Sizes
    rows: list[Json] = field(default_factory=list)

    @cached_property
    def cache(self) -> Path:
        """The dataset's features. They are reused if `work` is kept."""
        path = self.work / f"default{SUFFIX}"
        mpcache.extract(self.data, path, device=str(self.device), **self.sizes.backbone)
        return path

    def seconds(self, work: Callable[[], object]) -> float:
        self.wait()
        started = time.perf_counter()
        work()
        self.wait()
        return time.perf_counter() - started

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def in_turns(self, *contestants: Callable[[], float]) -> list[list[float]]:
        """Each one's figures. They take turns, so that drift in the machine's speed hits all alike."""
        rounds = [[contestant() for contestant in contestants] for _ in range(self.sizes.repeats)]
        return [list(figures) for figures in zip(*rounds, strict=True)]

    def row(self, title: str, unit: str, ours: list[float], baseline: list[float] | None = None) -> None:
        """Print and keep one row. The ratio is how many times faster ours is, round by round."""
        cells = [title, unit, spread(ours), "", ""]
        ratios = None
        if baseline:
            ratios = [a / b if unit.endswith("/s") else b / a for a, b in zip(ours, baseline, strict=True)]
            cells[3:] = spread(baseline), spread(ratios)
        self.rows.append(
            {"what": title, "unit": unit, "mpcache": ours, "baseline": baseline, "ratio": ratios}
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def spread(values: list[float]) -> str:
    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return f"{short(statistics.median(values))} ({short(min(values))} to {short(max(values))})"


def build_backbone(options: Json) -> Backbone:
    return load_backbone(BackboneConfig.build(options))


def mpcache_command(*words: object, **options: object) -> list[str]:
    """The command line for these words and keyword arguments."""
    command = [sys.executable, "-m", "mpcache", *map(str, words)]
    for name, value in options.items():
        command += [flag(name), json.dumps(value) if isinstance(value, dict) else str(value)]
    return command


def command_result(*words: object, **options: object) -> Json:
    """Run a command in a process of its own, as a user would, and replace any earlier output."""
    command = mpcache_command(*words, "--force", "--json", **options)
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
