"""Images → the best model that a time limit allows, exported and reported."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

from mpcache.api.keywords import FeatureKeywords, spelled_out
from mpcache.config.setting import given_values
from mpcache.errors import MpcacheError, flag
from mpcache.runtime.files import StrPath, named_after
from mpcache.runtime.isolation import isolated
from mpcache.specs import Json


@isolated
@spelled_out
def fit(
    source: Any,
    output: StrPath | None = None,
    *,
    time_limit: float | None = None,
    max_latency: float | None = None,
    refit: bool | None = None,
    dtype: str | None = None,
    views: int | None = None,
    balance: bool | None = None,
    seed: int | None = None,
    samples: bool | None = None,
    device: str = "auto",
    precision: str = "auto",
    max_memory: float | None = None,
    strict: bool = False,
    force: bool = False,
    on_epoch: Callable[[Json], object] | None = None,
    **settings: Unpack[FeatureKeywords],
) -> Json:
    """Extract, try ever slower trainings, blend and refit the best, export that and write a report.

    `time_limit` is the total in seconds. Without it, extraction takes what it needs and the rest gets 600.
    `max_latency` is the most milliseconds that the exported file may take for one image on this device.
    Another call with the same `output` reuses the cache and the finished runs. `source` may be a cache, or
    in memory as for `extract`. `on_epoch` is called with the metrics of each candidate's epochs.
    """
    given = given_values(locals() | settings)
    started = time.monotonic()
    # Importing PyTorch takes seconds, which count against the limit.
    from mpcache.papers.benchmarks import open_images
    from mpcache.runtime.ranks import is_launched
    from mpcache.study.fit import Fit

    for name, unit in (("time_limit", "seconds"), ("max_latency", "milliseconds")):
        if name in given and not (isinstance(given[name], int | float) and 0 < given[name] < math.inf):
            raise MpcacheError(f"{flag(name)} takes a positive number of {unit}, not {given[name]!r}.")
    source = open_images(source, given)
    if is_launched():
        raise MpcacheError("fit runs in one process. Start it without torchrun.")
    path = Path(output or named_after(source.path, "-fit"))
    return Fit(source, given, path, started, on_epoch).run()
