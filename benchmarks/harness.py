"""What the benchmarks share: their settings, a clock, and the table's rows."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

import mpcache


@dataclass
class Bench:
    data: Path
    work: Path
    device: torch.device
    repeats: int

    @cached_property
    def cache(self) -> Path:
        """The dataset with the default backbone. It is reused if `work` is kept."""
        mpcache.extract(self.data, self.work / "default.zarr", device=str(self.device))
        return self.work / "default.zarr"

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
        rounds = [[contestant() for contestant in contestants] for _ in range(self.repeats)]
        return [list(figures) for figures in zip(*rounds, strict=True)]


def spread(values: list[float]) -> str:
    def short(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return f"{short(statistics.median(values))} ({short(min(values))} to {short(max(values))})"


def row(title: str, unit: str, ours: list[float], baseline: list[float] | None = None) -> None:
    """The ratio is how many times faster ours is, round by round."""
    cells = [title, unit, spread(ours), "", ""]
    if baseline:
        ratios = [a / b if unit.endswith("/s") else b / a for a, b in zip(ours, baseline, strict=True)]
        cells[3:] = spread(baseline), spread(ratios)
    print(f"| {' | '.join(cells)} |", flush=True)
