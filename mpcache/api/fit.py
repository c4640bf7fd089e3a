"""Images → the best model that a time limit allows, exported and reported."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mpcache.config.setting import given_values
from mpcache.errors import MpcacheError
from mpcache.runtime import files
from mpcache.runtime.files import StrPath
from mpcache.runtime.isolation import isolated
from mpcache.specs import Json


@isolated
def fit(
    source: Any,
    output: StrPath | None = None,
    *,
    time_limit: float | None = None,
    backbone: StrPath | None = None,
    weights: StrPath | None = None,
    img_size: int | str | Sequence[int] | None = None,
    resize_mode: str | None = None,
    crop_pct: float | None = None,
    backbone_args: Json | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    window: Sequence[float] | None = None,
    root: StrPath | None = None,
    task: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    label_separator: str | None = None,
    decimal_mark: str | None = None,
    label_case: str | None = None,
    class_depth: int | str | None = None,
    val_fraction: float | None = None,
    dtype: str | None = None,
    pool: int | None = None,
    blocks: int | Sequence[int] | None = None,
    views: int | None = None,
    flip: bool | None = None,
    balance: bool | None = None,
    seed: int | None = None,
    samples: bool | None = None,
    device: str = "auto",
    precision: str = "auto",
    max_memory: float | None = None,
    workers: int | None = None,
    strict: bool = False,
    force: bool = False,
    on_epoch: Callable[[Json], object] | None = None,
) -> Json:
    """Extract, try ever slower trainings, choose on validation, export the winner and write a report.

    `time_limit` is the total in seconds. Without it, extraction takes what it needs and the rest gets 600.
    Another call with the same `output` reuses the cache and the finished runs. `source` may be a cache, or
    in memory as for `extract`. `on_epoch` is called with the figures of each candidate's epochs.
    """
    given = given_values(locals())
    started = time.monotonic()
    # Importing PyTorch takes seconds, which count against the limit.
    from mpcache.papers.benchmarks import open_images
    from mpcache.runtime.ranks import is_launched
    from mpcache.study.fit import Fit

    if time_limit is not None and not (
        isinstance(given["time_limit"], int | float) and 0 < time_limit < math.inf
    ):
        raise MpcacheError(f"--time-limit takes a positive number of seconds, not {time_limit!r}.")
    source = open_images(source, given)
    if is_launched():
        raise MpcacheError("fit runs in one process. Start it without torchrun.")
    path = Path(output) if output else files.named_after(source.path, "-fit")
    return Fit(source, given, path, started, on_epoch).run()
