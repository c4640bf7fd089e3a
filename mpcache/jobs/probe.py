"""Cache or images → a run, or a series of them."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mpcache import files
from mpcache.config.setting import given_values
from mpcache.experiments.probe_settings import probe_config
from mpcache.experiments.series import Series
from mpcache.experiments.single_run import train_and_save
from mpcache.files import StrPath
from mpcache.isolation import isolated
from mpcache.listening import Listener
from mpcache.live_arguments import with_live_arguments
from mpcache.ranks import launched_ranks
from mpcache.report import documents
from mpcache.specs import Json


@isolated
@with_live_arguments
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
    config = probe_config(given_values(locals()))
    path = Path(output) if output else files.named_after(config.source, f"-{config.name}")
    series = Series.of(config)
    with launched_ranks() as ranks, ExitStack() as lock:
        ranks.on_first(lambda: lock.enter_context(files.sole_writer(path)))
        if series.is_one_run:
            summary = train_and_save(config.with_settings(shots=max(series.shots, default=None)), path, ranks)
        else:
            summary = series.run(config, path, ranks)
    names = {
        "run": str(path),
        "report": str(path / documents.PAGE),
        "head": config.train.head,
        "tuning": config.train.tune,
    }
    return names | summary
