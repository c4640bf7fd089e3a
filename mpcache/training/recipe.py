"""The settings of the training loop, and defaults that scale with the data."""

import math
from dataclasses import dataclass

from mpcache.errors import MpcacheError, require_at_least, require_choice, require_share

EPOCHS = 8
FEWEST_STEPS = 150  # small datasets get more epochs,
FEWEST_EPOCHS, ENOUGH_IMAGES_SEEN = 4, 2_000_000  # and very large ones fewer
BATCH_SIZES = {0: 32, 4_000: 64, 16_000: 128, 64_000: 256}  # from this many training images on
TOKEN_SHARE, FEWEST_TOKENS, MOST_TOKENS = 1 / 12, 24, 96
CROPS = ("mild", "paper", "none")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int
    batch_size: int  # over all ranks, and over the parts that are accumulated
    learning_rates: tuple[float, ...] | None  # None: each model's own
    head_rate: float | None = None  # of the head on a tuned backbone; None: the same as the tuning's
    train_tokens: int
    accumulate: int = 1
    ema: float = 0.0
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    warmup: float = 0.1  # the share of steps; a cosine follows
    betas: tuple[float, float] = (0.8, 0.95)  # short memories suit a few hundred steps

    def images_in_a_pass(self, ranks: int) -> int:
        return math.ceil(self.batch_size / (ranks * self.accumulate))

    def rate_factor(self, step: int, steps: int) -> float:
        warm = math.ceil(self.warmup * steps)
        if step < warm:
            return (step + 1) / warm
        return (1 + math.cos(math.pi * (step - warm + 1) / (steps - warm + 1))) / 2


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The user's settings. None takes the default for the data."""

    epochs: int | None = None
    batch_size: int | None = None
    lr: tuple[float, ...] | None = None
    head_lr: float | None = None
    train_tokens: int | None = None
    accumulate: int = 1
    ema: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(0, epochs=self.epochs)
        require_at_least(1, batch_size=self.batch_size, accumulate=self.accumulate)
        require_at_least(2, train_tokens=self.train_tokens)
        require_share(ema=self.ema)
        if self.lr is not None and not (self.lr and all(0 < rate < math.inf for rate in self.lr)):
            raise MpcacheError("--lr takes one or more positive numbers, such as 1e-3,3e-3.")
        if self.head_lr is not None and not 0 < self.head_lr < math.inf:
            raise MpcacheError("--head-lr takes a positive number, such as 1e-3.")

    def recipe_for(self, images: int, tokens: int, multiple: int = 1) -> Recipe:
        """The batch is rounded up to a multiple, such as the number of ranks."""
        usual_batch = max(size for fewest, size in BATCH_SIZES.items() if images >= fewest)
        batch_size = math.ceil(min(self.batch_size or usual_batch, images) / multiple) * multiple
        epochs = min(EPOCHS, max(FEWEST_EPOCHS, ENOUGH_IMAGES_SEEN // images))
        epochs = max(epochs, math.ceil(FEWEST_STEPS / math.ceil(images / batch_size)))
        usual_tokens = min(MOST_TOKENS, max(FEWEST_TOKENS, round(tokens * TOKEN_SHARE)))
        return Recipe(
            epochs=epochs if self.epochs is None else self.epochs,
            batch_size=batch_size,
            learning_rates=self.lr,
            head_rate=self.head_lr,
            train_tokens=min(tokens, self.train_tokens or usual_tokens),
            accumulate=self.accumulate,
            ema=self.ema,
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
        if not all(0 <= alpha < math.inf for alpha in (self.mixup, self.cutmix)):
            raise MpcacheError("--mixup and --cutmix take a number from 0 up, such as 0.8.")

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)
