"""The settings of the training loop, and defaults that scale with the data."""

import math
from dataclasses import dataclass

from mpcache.errors import MpcacheError, require_at_least

LEARNING_RATE = 1.5e-3
EPOCHS = 8
FEWEST_STEPS = 150  # small datasets get more epochs,
FEWEST_EPOCHS, ENOUGH_IMAGES_SEEN = 4, 2_000_000  # and very large ones fewer
BATCH_SIZES = {0: 32, 4_000: 64, 16_000: 128, 64_000: 256}  # from this many training images on
TOKEN_SHARE, FEWEST_TOKENS, MOST_TOKENS = 1 / 12, 24, 96


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int
    batch_size: int  # over all ranks
    learning_rates: tuple[float, ...]
    train_tokens: int
    weight_decay: float = 0.05
    label_smoothing: float = 0.1
    warmup: float = 0.1  # the share of steps; a cosine follows
    betas: tuple[float, float] = (0.8, 0.95)  # short memories suit a few hundred steps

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
    learning_rates: tuple[float, ...] | None = None
    train_tokens: int | None = None

    def __post_init__(self) -> None:
        require_at_least(1, epochs=self.epochs, batch_size=self.batch_size)
        require_at_least(2, train_tokens=self.train_tokens)
        rates = self.learning_rates
        if rates is not None and not (rates and all(0 < rate < math.inf for rate in rates)):
            raise MpcacheError("--lr takes one or more positive numbers, such as 1e-3,3e-3.")

    def recipe_for(self, images: int, tokens: int, ranks: int) -> Recipe:
        usual_batch = max(size for fewest, size in BATCH_SIZES.items() if images >= fewest)
        batch_size = math.ceil(min(self.batch_size or usual_batch, images) / ranks) * ranks
        epochs = min(EPOCHS, max(FEWEST_EPOCHS, ENOUGH_IMAGES_SEEN // images))
        epochs = max(epochs, math.ceil(FEWEST_STEPS / math.ceil(images / batch_size)))
        usual_tokens = min(MOST_TOKENS, max(FEWEST_TOKENS, round(tokens * TOKEN_SHARE)))
        return Recipe(
            epochs=self.epochs or epochs,
            batch_size=batch_size,
            learning_rates=self.learning_rates or (LEARNING_RATE,),
            train_tokens=min(tokens, self.train_tokens or usual_tokens),
        )
