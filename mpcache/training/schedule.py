"""How long a training runs and at which rates, with defaults that scale with the data."""

import math
from dataclasses import dataclass
from typing import Self

from mpcache.config.training import OptimisationConfig
from mpcache.specs import Json, to_json

EPOCHS = 8
EPOCHS_FROM_A_BLOCK = 6
FEWEST_STEPS = 150  # small datasets get more epochs, to reach this
FEWEST_EPOCHS = 4
ENOUGH_IMAGES_SEEN = 2_000_000  # very large ones get fewer
BATCH_SIZES = {0: 32, 4_000: 64, 16_000: 128, 64_000: 256}  # from this many training images on
TOKEN_FRACTION = 1 / 12
FEWEST_TOKENS = 24
MOST_TOKENS = 96
BASE_BATCH = 256  # the batch that --base-lr is the rate for
FIRST_LR = 1e-7
LOWEST_LR = 1e-8


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """An OptimisationConfig, with the values that it leaves to the data."""

    config: OptimisationConfig
    epochs: int
    batch_size: int  # over all ranks, and over the parts that are accumulated
    lr: tuple[float, ...] | None  # None: each model's own
    train_tokens: int

    @classmethod
    def of(
        cls, config: OptimisationConfig, images: int, tokens: int, multiple: int = 1, epochs: int = EPOCHS
    ) -> Self:
        """`epochs` is the default for a dataset of ordinary size. The batch is rounded up to a multiple."""
        usual_batch = max(size for fewest, size in BATCH_SIZES.items() if images >= fewest)
        batch_size = math.ceil(min(config.batch_size or usual_batch, images) / multiple) * multiple
        epochs = min(epochs, max(FEWEST_EPOCHS, ENOUGH_IMAGES_SEEN // images))
        epochs = max(epochs, math.ceil(FEWEST_STEPS / math.ceil(images / batch_size)))
        usual_tokens = min(MOST_TOKENS, max(FEWEST_TOKENS, round(tokens * TOKEN_FRACTION)))
        scaled_lrs = tuple(lr * batch_size / BASE_BATCH for lr in config.base_lr or ())
        return cls(
            config=config,
            epochs=epochs if config.epochs is None else config.epochs,
            batch_size=batch_size,
            lr=scaled_lrs or config.lr,
            train_tokens=min(tokens, config.train_tokens or usual_tokens),
        )

    @property
    def all_epochs(self) -> int:
        return self.epochs + round(self.config.cooldown * self.epochs)

    @property
    def candidates(self) -> int:
        """How many pairs of rate and decay are tried."""
        return len(self.lr or [None]) * len(self.config.weight_decay)

    def images_in_a_pass(self, ranks: int) -> int:
        return math.ceil(self.batch_size / (ranks * self.config.accumulate))

    def lr_at(self, peak: float, epoch: int, batch: int, batches: int) -> float:
        if epoch >= self.epochs:
            return LOWEST_LR
        if self.config.schedule == "epoch":  # as in timm, the warm-up hides the start of the cosine
            warm = round(self.config.warmup * self.epochs)
            if epoch < warm:
                return FIRST_LR + (peak - FIRST_LR) * epoch / warm
            return LOWEST_LR + (peak - LOWEST_LR) * _cosine(epoch / self.epochs)
        step = epoch * batches + batch
        steps = self.epochs * batches
        warm = math.ceil(self.config.warmup * steps)
        if step < warm:
            return peak * ((step + 1) / warm)
        return peak * _cosine((step - warm + 1) / (steps - warm + 1))

    def as_settings(self) -> Json:
        """The settings that repeat this schedule. `lr` stands in for `base_lr`."""
        resolved = to_json(self)
        settings = resolved.pop("config") | resolved
        del settings["base_lr"]
        return settings


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2
