"""Cache or images → a run, or a series of them."""

from pathlib import Path
from typing import Any, Unpack

from mpcache.api.keywords import ProbeKeywords, spelled_out
from mpcache.config.recipes import recipe_settings
from mpcache.config.setting import given_values
from mpcache.papers.benchmarks import open_source
from mpcache.runs.run import PAGE, RUN, Run
from mpcache.runtime.devices import Hardware
from mpcache.runtime.files import StrPath, named_after, sole_writer
from mpcache.runtime.isolation import isolated
from mpcache.runtime.outputs import Output
from mpcache.runtime.ranks import launched_ranks
from mpcache.specs import Json
from mpcache.study.candidates import Candidate
from mpcache.study.probe_settings import probe_config
from mpcache.study.series import Series
from mpcache.study.study import Study
from mpcache.training.fitting import Listener

RECORD_KEYS = (
    *("mode", "trainable_parameters", "metrics", "metrics_by_target", "calibration", "thresholds", "choices"),
    *("intervals", "baseline", "clean", "groups", "cached", "pruning", "samples", "warnings", "seconds"),
)


@isolated
@spelled_out
def probe(
    source: Any,
    output: StrPath | None = None,
    *,
    device: str = "auto",
    strict: bool = False,
    force: bool = False,
    on_epoch: Listener | None = None,
    **settings: Unpack[ProbeKeywords],
) -> Json:
    """Fit a head on the training split, choosing on validation, and score it.

    It trains live, on the images, if `source` is not a cache, or if a tuning changes the backbone and does
    not start at a cached block. Several seeds, several `shots`, or a folder of VTAB-1k tasks give a folder
    of runs. `source` may be in memory, as for `extract`. `on_epoch` is called with each epoch's metrics.
    """
    given = given_values(locals() | settings)
    source = open_source(source, recipe_settings(given) | given)
    config = probe_config(source, given)
    path = Path(output or named_after(source.path, f"-{config.name}"))
    series = Series.of(source, config)
    result = {
        "run": str(path),
        "report": str(path / PAGE),
        "head": config.train.head,
        "tuning": config.train.tune,
    }
    with launched_ranks() as ranks:
        hardware = Hardware.of(config.execution, ranks)
        if not series.is_one_run:
            return result | series.run(path, hardware, on_epoch)
        candidate = Candidate(path.name, source, config.with_settings(shots=series.shots[0]))
        with ranks.entered_on_first(sole_writer(path)):
            run = Study(hardware, listener=on_epoch).train(candidate, Output(path, RUN, force))
    return result | _summary(run)


def _summary(run: Run) -> Json:
    summary = {name: getattr(run.record, name) for name in RECORD_KEYS}
    if run.tokenizer:
        summary |= {"input": "text", "truncated": run.record.truncated}
    skipped = [skip._asdict() for skip in run.skipped]
    return summary | {"blocks": run.blocks, "from_block": run.from_block, "skipped": skipped}
