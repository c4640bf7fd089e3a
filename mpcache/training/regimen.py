"""The settings of the training loop, and defaults that scale with the data."""

import math
from dataclasses import dataclass, fields

from mpcache.choices import CRITERIA, CROPS, OPTIMISERS, SCHEDULES
from mpcache.errors import (
    MpcacheError,
    flag,
    require_at_least,
    require_between,
    require_choice,
    require_share,
)

EPOCHS = 8
FEWEST_STEPS = 150  # small datasets get more epochs,
FEWEST_EPOCHS, ENOUGH_IMAGES_SEEN = 4, 2_000_000  # and very large ones fewer
BATCH_SIZES = {0: 32, 4_000: 64, 16_000: 128, 64_000: 256}  # from this many training images on
TOKEN_SHARE, FEWEST_TOKENS, MOST_TOKENS = 1 / 12, 24, 96
BASE_BATCH = 256  # the batch that --base-lr is the rate for
FIRST_RATE, LOWEST_RATE = 1e-7, 1e-8
LARGEST_SETTING = 1e30  # float32 still holds this after it is scaled by a batch size
MAX_EPOCHS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Optimisation:
    """The settings whose defaults do not depend on the data."""

    optimiser: str | None = None  # None: AdamW, or an exact solution for a head that has one
    head_lr: float | None = None  # of the head on a tuned backbone; None: the same as the tuning's
    weight_decay: tuple[float, ...] = (0.05,)
    betas: tuple[float, ...] = (0.8, 0.95)  # short memories suit a few hundred steps
    label_smoothing: float = 0.1
    schedule: str = "step"
    warmup: float = 0.1  # a share of the epochs; a cosine follows
    cooldown: float = 0.0  # further epochs at the lowest rate, as a share of the others
    accumulate: int = 1
    ema: float = 0.0
    choose_by: str = "loss"

    def __post_init__(self) -> None:
        require_choice("optimiser", self.optimiser or OPTIMISERS[0], OPTIMISERS)
        require_choice("schedule", self.schedule, SCHEDULES)
        require_choice("--choose-by", self.choose_by, CRITERIA)
        require_at_least(1, accumulate=self.accumulate)
        require_share(
            ema=self.ema, label_smoothing=self.label_smoothing, warmup=self.warmup, cooldown=self.cooldown
        )
        if self.head_lr is not None and not 0 < self.head_lr <= LARGEST_SETTING:
            raise MpcacheError(f"--head-lr takes a positive number up to {LARGEST_SETTING:g}, such as 1e-3.")
        if not (self.weight_decay and all(0 <= decay <= LARGEST_SETTING for decay in self.weight_decay)):
            raise MpcacheError(f"--weight-decay takes numbers from 0 to {LARGEST_SETTING:g}, such as 0,1e-4.")
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise MpcacheError("--betas takes two numbers from 0 to below 1, such as 0.9,0.999.")


@dataclass(frozen=True, kw_only=True)
class Regimen(Optimisation):
    epochs: int
    batch_size: int  # over all ranks, and over the parts that are accumulated
    lr: tuple[float, ...] | None  # None: each model's own
    train_tokens: int

    @property
    def all_epochs(self) -> int:
        return self.epochs + round(self.cooldown * self.epochs)

    @property
    def candidates(self) -> int:
        return len(self.lr or [None]) * len(self.weight_decay)

    def images_in_a_pass(self, ranks: int) -> int:
        return math.ceil(self.batch_size / (ranks * self.accumulate))

    def rate(self, peak: float, epoch: int, batch: int, batches: int) -> float:
        if epoch >= self.epochs:
            return LOWEST_RATE
        if self.schedule == "epoch":  # timm's: the cosine starts at epoch 0, and the warm-up hides its start
            if epoch < (warm := round(self.warmup * self.epochs)):
                return FIRST_RATE + (peak - FIRST_RATE) * epoch / warm
            return LOWEST_RATE + (peak - LOWEST_RATE) * _cosine(epoch / self.epochs)
        step, steps = epoch * batches + batch, self.epochs * batches
        if step < (warm := math.ceil(self.warmup * steps)):
            return peak * ((step + 1) / warm)
        return peak * _cosine((step - warm + 1) / (steps - warm + 1))


@dataclass(frozen=True, kw_only=True)
class Overrides(Optimisation):
    """The user's settings. None takes the default for the data."""

    epochs: int | None = None
    batch_size: int | None = None
    lr: tuple[float, ...] | None = None
    base_lr: tuple[float, ...] | None = None
    train_tokens: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between(0, MAX_EPOCHS, epochs=self.epochs)
        require_at_least(1, batch_size=self.batch_size)
        require_at_least(2, train_tokens=self.train_tokens)
        for name, rates in {"lr": self.lr, "base_lr": self.base_lr}.items():
            if rates is not None and not (rates and all(0 < rate <= LARGEST_SETTING for rate in rates)):
                raise MpcacheError(
                    f"{flag(name)} takes positive numbers up to {LARGEST_SETTING:g}, such as 1e-3,3e-3."
                )
        if self.lr and self.base_lr:
            raise MpcacheError("--lr and --base-lr both set the learning rate. Give one of them.")

    def regimen_for(self, images: int, tokens: int, multiple: int = 1) -> Regimen:
        """The batch is rounded up to a multiple, such as the number of ranks."""
        usual_batch = max(size for fewest, size in BATCH_SIZES.items() if images >= fewest)
        batch_size = math.ceil(min(self.batch_size or usual_batch, images) / multiple) * multiple
        epochs = min(EPOCHS, max(FEWEST_EPOCHS, ENOUGH_IMAGES_SEEN // images))
        epochs = max(epochs, math.ceil(FEWEST_STEPS / math.ceil(images / batch_size)))
        usual_tokens = min(MOST_TOKENS, max(FEWEST_TOKENS, round(tokens * TOKEN_SHARE)))
        return Regimen(
            epochs=epochs if self.epochs is None else self.epochs,
            batch_size=batch_size,
            lr=tuple(rate * batch_size / BASE_BATCH for rate in self.base_lr) if self.base_lr else self.lr,
            train_tokens=min(tokens, self.train_tokens or usual_tokens),
            **{field.name: getattr(self, field.name) for field in fields(Optimisation)},
        )


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """What live training does to its images and, with `drop_path`, inside the backbone."""

    crop: str = "mild"
    flip: bool = True
    randaugment: bool = False
    mixup: float = 0.0
    cutmix: float = 0.0
    erasing: float = 0.0
    drop_path: float = 0.0

    def __post_init__(self) -> None:
        require_choice("crop", self.crop, CROPS)
        require_share(drop_path=self.drop_path)
        if not 0 <= self.erasing <= 1:
            raise MpcacheError(f"--erasing is a probability, from 0 to 1, not {self.erasing}.")
        if not all(alpha == 0 or 1e-6 <= alpha <= 1e6 for alpha in (self.mixup, self.cutmix)):
            raise MpcacheError("--mixup and --cutmix take 0, or a number from 1e-6 to 1e6, such as 0.8.")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2
