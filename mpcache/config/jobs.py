"""The whole config of `extract` and of `probe`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mpcache.config.inputs import PRECISIONS, STORAGE_TYPES, BackboneConfig, SourceConfig, TextConfig
from mpcache.config.setting import Config, given_values, setting
from mpcache.config.training import CACHED, LIVE, PRECISION_HELP, TrainConfig
from mpcache.errors import MAX_SEED, MpcacheError
from mpcache.runtime.display import short_name
from mpcache.specs import Json

MAX_SEEDS = 100


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig(Config):
    """How a job runs on this machine. These are no part of a method, so a recipe cannot set them."""

    section = "Running"

    device: str = setting(
        "auto", "Where to compute: auto, cpu, cuda, cuda:N, mps, or cuda:all for every GPU."
    )
    max_memory: float | None = setting(
        None,
        "Stream cached tokens from disk if they need more memory than this.",
        usual="what is free",
        at_least=0,
        metavar="GB",
    )
    workers: int | None = setting(
        None, "The number of processes that decode images.", usual="by the cores", limits=(0, 1024)
    )
    strict: bool = setting(False, "Stop at an unreadable image instead of skipping it.", is_negatable=False)
    force: bool = setting(False, "Replace an earlier output of mpcache's.", is_negatable=False)


@dataclass(frozen=True, kw_only=True)
class CacheConfig(Config):
    section = "The cache"

    dtype: str = setting(
        "float16",
        "The number type that tokens are stored in. compact keeps their principal axes in int8.",
        choices=STORAGE_TYPES,
    )
    summary_only: bool = setting(
        False, "Store no tokens. That is enough for linear, knn and mlp.", is_negatable=False
    )
    unlabelled: bool = setting(False, "Cache all the images in a folder without labels, for `predict`.")
    blocks: tuple[int, ...] = setting(
        (),
        "Also keep the output of these blocks (or stages), counted from 1, for `probe --blocks` and "
        "`probe --from-block`. They can be added to an existing cache.",
    )
    views: int = setting(0, "Also cache N augmented views of each training image.", limits=(0, 1000))
    flip: bool = setting(
        False, "Mirror half of those views. Give this only if no label depends on left and right."
    )
    seed: int = setting(
        0, "The seed of the held-out validation split and of the views.", limits=(0, MAX_SEED)
    )
    precision: str = setting("auto", PRECISION_HELP, choices=PRECISIONS)
    batch_size: int | None = setting(None, "Images in one forward pass.", usual="by the device", at_least=1)


@dataclass(frozen=True, kw_only=True)
class SeriesConfig(Config):
    section = "Several runs"

    seeds: int | None = setting(
        None,
        "Make N runs, with seeds from --seed on.",
        usual="1; with several --shots, 3",
        limits=(1, MAX_SEEDS),
    )
    shots: tuple[int, ...] = setting(
        (), "Train on only this many images of each class, with a run for each number."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.shots, default=1) < 1:
            raise MpcacheError(f"--shots must be at least 1, not {min(self.shots)}.")


@dataclass(frozen=True, kw_only=True)
class ExtractConfig(Config):
    requested: Json  # what the user or a recipe named; an existing cache supplies the rest
    cache: CacheConfig
    backbone: BackboneConfig
    reading: SourceConfig
    execution: ExecutionConfig

    @classmethod
    def of(cls, requested: Json) -> Self:
        return cls.build(requested | {"requested": requested})


@dataclass(frozen=True, kw_only=True)
class ProbeConfig(Config):
    requested: Json  # what the user, a recipe or a series named, which the run records
    train: TrainConfig
    series: SeriesConfig
    backbone: BackboneConfig
    reading: SourceConfig
    text: TextConfig
    execution: ExecutionConfig
    notices: list[str] = field(default_factory=list)  # warnings about a recipe's settings
    cache_dir: Path | None = setting(
        None, "Extract the images into this folder first, and train on that cache.", metavar="FOLDER"
    )

    @classmethod
    def of(cls, requested: Json, notices: list[str]) -> Self:
        head, tune = head_and_tuning(requested)
        derived = {"head": head, "tune": tune, "mode": training_mode(requested), "notices": notices}
        return cls.build(requested | derived | {"requested": requested})

    @property
    def name(self) -> str:
        """A name for the run's folder, such as mp-lora-from8."""
        head = self.requested.get("head", self.train.head)
        return short_name(head, self.requested.get("tune"), self.train.blocks, self.train.tuning.from_block)

    def with_settings(self, **changes: Any) -> Self:
        """The config of another run of a series. None returns a setting to its default."""
        return self.of(given_values(self.requested | changes), self.notices)


RECIPE_SETTINGS = {
    name: value for name, value in ProbeConfig.settings().items() if name not in ExecutionConfig.settings()
}


def head_and_tuning(requested: Json) -> tuple[str, str | None]:
    head = requested.get("head", TrainConfig.head)
    tuning = requested.get("tune")
    if head != "mp+":
        return head, tuning
    if tuning not in (None, "psrp"):
        raise MpcacheError(f"--head mp+ means --head mp --tune psrp. Use --head mp with --tune {tuning}.")
    return "mp", "psrp"


def training_mode(requested: Json) -> str:
    """Training reads a cache if there is one, unless a tuning changes features that it has stored.

    `probe_config` adds `is_cache` from the source, and a `mode` if the cache lacks a tuning's first block.
    """
    has_cache = requested.get("is_cache") or requested.get("cache_dir")
    changes_cached = head_and_tuning(requested)[1] and not requested.get("from_block")
    return requested.get("mode", CACHED if has_cache and not changes_cached else LIVE)
