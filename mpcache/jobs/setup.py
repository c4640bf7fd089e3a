"""The settings that all training shares, and the workshop that they make for a cache."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from mpcache.data.dataset import Item
from mpcache.devices import resolve_device, training_precision
from mpcache.errors import MpcacheError, require_at_least, require_seed
from mpcache.heads.head import Head
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.material import Material
from mpcache.jobs.workshop import Workshop
from mpcache.ranks import Ranks
from mpcache.specs import CLASSIFICATION
from mpcache.training.cached_split import CachedSplit
from mpcache.training.recipe import Overrides, Recipe


@dataclass(frozen=True, kw_only=True)
class Setup:
    overrides: Overrides
    device: torch.device
    ranks: Ranks
    precision: str = "auto"
    seed: int = 0
    balance: bool = False
    mix: bool = True
    max_memory: float | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        require_at_least(0, max_memory=self.max_memory, workers=self.workers)
        require_seed(self.seed)

    @classmethod
    def of(cls, arguments: Arguments, ranks: Ranks) -> Self:
        overrides = arguments.settings(Overrides, lr=arguments.numbers("lr"))
        if not arguments.get("init"):
            require_at_least(1, epochs=overrides.epochs)
        device = resolve_device(arguments.get("device"), ranks.local_rank)
        return arguments.settings(cls, overrides=overrides, device=device, ranks=ranks)

    def recipe_for(self, material: Material, heads: list[Head], in_pairs: bool = False) -> Recipe:
        """Mixup and CutMix take images `in_pairs`."""
        images, multiple = len(material.items("train")), self.ranks.count * (2 if in_pairs else 1)
        recipe = self.overrides.recipe_for(images, material.shape.tokens, multiple)
        if material.dataset.task != CLASSIFICATION and not self.overrides.train_tokens:
            # A sample would miss small objects, and teach a count or an area too close to its mean.
            recipe = replace(recipe, train_tokens=material.shape.tokens)
        has_batch_norm = any(isinstance(m, torch.nn.BatchNorm1d) for head in heads for m in head.modules())
        if recipe.batch_size < self.ranks.count * recipe.accumulate * (2 if has_batch_norm else 1):
            raise MpcacheError(
                f"A batch of {recipe.batch_size} is too small: each pass of each rank needs "
                f"{'two images, for the BatchNorm in the head' if has_batch_norm else 'an image'}. "
                "Use a larger --batch-size or a smaller --accumulate."
            )
        return recipe

    def on_cache(self, material: Material, heads: list[Head]) -> Workshop:
        cache, with_tokens = material.cache, any(head.reads_tokens for head in heads)
        assert cache is not None
        if with_tokens:
            cache.require_tokens()

        def open_split(items: list[Item]) -> CachedSplit:
            return CachedSplit(
                cache,
                items,
                self.device,
                self.ranks,
                with_tokens=with_tokens,
                views=cache.catalog.views.count if items[0].split == "train" else 0,
                max_bytes=None if self.max_memory is None else int(min(self.max_memory, 1e9) * 1e9),
            )

        return Workshop(
            material=material,
            open_split=open_split,
            recipe=self.recipe_for(material, heads),
            seed=self.seed,
            precision=training_precision(self.precision, self.device, is_live=False),
            balance=self.balance,
        )
