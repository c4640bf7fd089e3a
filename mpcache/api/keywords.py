"""The public functions' keywords that default to None. `mpcache.config` has their help and their checks."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypedDict, get_args

from mpcache.runtime.files import StrPath
from mpcache.specs import Json

Arguments = ParamSpec("Arguments")


class TableKeywords(TypedDict, total=False):
    root: StrPath | None
    path_column: str | None
    label_column: str | None
    split_column: str | None
    label_separator: str | None
    label_case: str | None
    class_depth: int | str | None


class FeatureKeywords(TableKeywords, total=False):
    task: str | None
    group_column: str | None
    decimal_mark: str | None
    val_fraction: float | None
    backbone: StrPath | None
    weights: StrPath | None
    img_size: int | str | Sequence[int] | None
    resize_mode: str | None
    crop_pct: float | None
    backbone_args: Json | None
    mean: Sequence[float] | None
    std: Sequence[float] | None
    bands: Sequence[int] | None
    window: Sequence[float] | None
    pool: int | None
    blocks: int | Sequence[int] | None
    flip: bool | None
    workers: int | None


class TrainingKeywords(TypedDict, total=False):
    from_block: int | None
    seed: int | None
    epochs: int | None
    lr: float | Sequence[float] | None
    batch_size: int | None
    train_tokens: int | None
    balance: bool | None
    samples: bool | None


class ProbeKeywords(FeatureKeywords, TrainingKeywords, total=False):
    recipe: StrPath | None
    head: str | None
    centring: str | None
    width: int | None
    groups: int | None
    layers: int | None
    with_summary: bool | None
    triangle: bool | None
    batch_norm: bool | None
    init_std: float | None
    mix: bool | None
    tune: str | None
    init: StrPath | None
    rank: int | None
    depth: int | None
    side_backbone: str | None
    prompts: int | None
    read_out: str | None
    kv_prompts: int | None
    kv_strategy: str | None
    kv_separate: bool | None
    kv_place: str | None
    kv_init: str | None
    prune_tokens: float | Sequence[float] | None
    prune_segments: float | Sequence[float] | None
    base_lr: float | Sequence[float] | None
    head_lr: float | None
    accumulate: int | None
    ema: float | None
    optimiser: str | None
    weight_decay: float | Sequence[float] | None
    betas: Sequence[float] | None
    label_smoothing: float | None
    schedule: str | None
    warmup: float | None
    cooldown: float | None
    choose_by: str | None
    refit: bool | None
    seeds: int | None
    shots: int | Sequence[int] | None
    crop: str | None
    randaugment: bool | None
    mixup: float | None
    cutmix: float | None
    erasing: float | None
    drop_path: float | None
    grad_checkpointing: bool | None
    text_column: str | None
    max_length: int | None
    cache_dir: StrPath | None
    precision: str | None
    max_memory: float | None


def spelled_out(job: Callable[Arguments, Json]) -> Callable[Arguments, Json]:
    """List the keys of `**settings: Unpack[Keywords]` in the job's signature, and refuse any other."""
    signature = inspect.signature(job)
    *parameters, settings = signature.parameters.values()
    for name, kind in get_args(settings.annotation)[0].__annotations__.items():
        parameters.append(inspect.Parameter(name, settings.KEYWORD_ONLY, default=None, annotation=kind))
    signature = signature.replace(parameters=parameters)

    @wraps(job)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Json:
        if unknown := [name for name in keywords if name not in signature.parameters]:
            raise TypeError(f"{job.__name__}() got an unexpected keyword argument {unknown[0]!r}")
        return job(*arguments, **keywords)

    run.__signature__ = signature  # type: ignore[attr-defined]
    return run
