"""The settings that all training shares, and the workshop that they make for a cache."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from mpcache.data.dataset import Item
from mpcache.data.few_shot import few_shots
from mpcache.devices import resolve_device, training_precision
from mpcache.errors import MpcacheError, require_at_least, require_between, require_seed
from mpcache.heads.head import Head
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.material import Material
from mpcache.jobs.workshop import Workshop
from mpcache.ranks import Ranks
from mpcache.specs import CLASSIFICATION
from mpcache.training.cached_split import CachedSplit
from mpcache.training.regimen import Overrides, Regimen

MAX_SEEDS = 100
LISTS = ("lr", "base_lr", "weight_decay", "betas")


@dataclass(frozen=True, kw_only=True)
class Setup:
    overrides: Overrides
    device: torch.device
    ranks: Ranks
    precision: str = "auto"
    seed: int = 0
    balance: bool = False
    mix: bool = True
    samples: bool = True
    refit: bool = False
    shots: int | None = None
    max_memory: float | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        require_at_least(0, max_memory=self.max_memory)
        require_between(0, 1024, workers=self.workers)
        require_seed(self.seed)

    @classmethod
    def of(cls, arguments: Arguments, ranks: Ranks) -> Self:
        lists = {name: arguments.numbers(name) for name in arguments.among(LISTS)}
        overrides = arguments.settings(Overrides, **lists)
        if not arguments.get("init"):
            require_at_least(1, epochs=overrides.epochs)
        device = resolve_device(arguments.get("device"), ranks.local_rank)
        return arguments.settings(cls, overrides=overrides, device=device, ranks=ranks)

    def narrowed(self, material: Material) -> Material:
        material = replace(material, may_share_images=self.samples)
        if not self.shots:
            return material
        return replace(material, dataset=few_shots(material.dataset, self.shots, self.seed), shots=self.shots)

    def regimen_for(self, material: Material, heads: list[Head], in_pairs: bool = False) -> Regimen:
        """Mixup and CutMix take images `in_pairs`."""
        images, multiple = len(material.items("train")), self.ranks.count * (2 if in_pairs else 1)
        regimen = self.overrides.regimen_for(images, material.shape.tokens, multiple)
        if material.dataset.task != CLASSIFICATION and not self.overrides.train_tokens:
            # A sample would miss small objects, and teach a count or an area too close to its mean.
            regimen = replace(regimen, train_tokens=material.shape.tokens)
        has_batch_norm = any(isinstance(m, torch.nn.BatchNorm1d) for head in heads for m in head.modules())
        if regimen.batch_size < self.ranks.count * regimen.accumulate * (2 if has_batch_norm else 1):
            raise MpcacheError(
                f"A batch of {regimen.batch_size} is too small: each pass of each rank needs "
                f"{'two images, for the BatchNorm in the head' if has_batch_norm else 'an image'}. "
                "Use a larger --batch-size or a smaller --accumulate."
            )
        return regimen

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
            regimen=self.regimen_for(material, heads),
            seed=self.seed,
            precision=training_precision(self.precision, self.device, is_live=False),
            balance=self.balance,
            refit=self.refit,
        )
