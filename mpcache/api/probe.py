"""Cache or images → a run, or a series of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpcache.config.recipes import recipe_settings
from mpcache.config.setting import given_values
from mpcache.papers.benchmarks import open_source
from mpcache.runs.run import PAGE, RUN, Run
from mpcache.runtime import files
from mpcache.runtime.devices import Hardware
from mpcache.runtime.files import StrPath
from mpcache.runtime.isolation import isolated
from mpcache.runtime.outputs import Output
from mpcache.runtime.ranks import launched_ranks
from mpcache.specs import Json
from mpcache.study.candidates import Candidate
from mpcache.study.probe_settings import probe_config
from mpcache.study.series import Series
from mpcache.study.study import Study
from mpcache.training.fitting import Listener

OF_THE_RECORD = (
    *("mode", "trainable_parameters", "metrics", "metrics_by_target", "calibration", "thresholds", "choices"),
    *("cached", "pruning", "samples", "warnings", "seconds"),
)


@isolated
def probe(
    source: Any,
    output: StrPath | None = None,
    *,
    recipe: StrPath | None = None,
    head: str | None = None,
    centring: str | None = None,
    width: int | None = None,
    groups: int | None = None,
    layers: int | None = None,
    with_summary: bool | None = None,
    triangle: bool | None = None,
    batch_norm: bool | None = None,
    init_std: float | None = None,
    mix: bool | None = None,
    blocks: int | Sequence[int] | None = None,
    tune: str | None = None,
    from_block: int | None = None,
    init: StrPath | None = None,
    rank: int | None = None,
    depth: int | None = None,
    side_backbone: str | None = None,
    prompts: int | None = None,
    read_out: str | None = None,
    kv_prompts: int | None = None,
    kv_strategy: str | None = None,
    kv_separate: bool | None = None,
    kv_place: str | None = None,
    kv_init: str | None = None,
    prune_tokens: float | Sequence[float] | None = None,
    prune_segments: float | Sequence[float] | None = None,
    epochs: int | None = None,
    lr: float | Sequence[float] | None = None,
    base_lr: float | Sequence[float] | None = None,
    head_lr: float | None = None,
    batch_size: int | None = None,
    train_tokens: int | None = None,
    accumulate: int | None = None,
    ema: float | None = None,
    optimiser: str | None = None,
    weight_decay: float | Sequence[float] | None = None,
    betas: Sequence[float] | None = None,
    label_smoothing: float | None = None,
    schedule: str | None = None,
    warmup: float | None = None,
    cooldown: float | None = None,
    choose_by: str | None = None,
    refit: bool | None = None,
    balance: bool | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    shots: int | Sequence[int] | None = None,
    crop: str | None = None,
    flip: bool | None = None,
    randaugment: bool | None = None,
    mixup: float | None = None,
    cutmix: float | None = None,
    erasing: float | None = None,
    drop_path: float | None = None,
    grad_checkpointing: bool | None = None,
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
    pool: int | None = None,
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
    text_column: str | None = None,
    max_length: int | None = None,
    cache_dir: StrPath | None = None,
    samples: bool | None = None,
    device: str = "auto",
    precision: str | None = None,
    max_memory: float | None = None,
    workers: int | None = None,
    strict: bool = False,
    force: bool = False,
    on_epoch: Listener | None = None,
) -> Json:
    """Fit a head on the training split, choosing on validation, and score it.

    It trains live, on the images, if `source` is not a cache, or if a tuning changes the backbone and does
    not start at a cached block. Several seeds, several `shots`, or a folder of VTAB-1k tasks give a folder
    of runs. `source` may be in memory, as for `extract`. `on_epoch` is called with each epoch's figures.
    """
    given = given_values(locals())
    source = open_source(source, recipe_settings(given) | given)
    config = probe_config(source, given)
    path = Path(output) if output else files.named_after(source.path, f"-{config.name}")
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
        with ranks.entered_on_first(files.sole_writer(path)):
            run = Study(hardware, listener=on_epoch).train(candidate, Output(path, RUN, force))
    return result | _summary(run)


def _summary(run: Run) -> Json:
    summary = {name: getattr(run.record, name) for name in OF_THE_RECORD}
    if run.tokenizer:
        summary |= {"input": "text", "truncated": run.record.truncated}
    return summary | {
        "blocks": run.blocks,
        "from_block": run.from_block,
        "skipped": [skip._asdict() for skip in run.skipped],
    }
