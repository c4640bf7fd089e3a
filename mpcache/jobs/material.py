"""What a run is trained on: a dataset and a backbone, from a cache or from the user's arguments."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.data.audit import audit
from mpcache.data.dataset import Dataset, Item
from mpcache.errors import MpcacheError, some_of
from mpcache.report.standings import Contender, Trial
from mpcache.specs import CLASSIFICATION, BackboneSpec, FeatureShape


@dataclass(frozen=True, kw_only=True)
class Material:
    path: Path
    dataset: Dataset
    backbone: BackboneSpec
    shape: FeatureShape
    samples: np.ndarray
    embedded_backbone: bytes | None
    cache: Cache | None = None

    def __post_init__(self) -> None:
        trained = {item.label for item in self.items("train")}
        if len(trained) < 2:
            what = "classes" if self.dataset.task == CLASSIFICATION else "different labels"
            raise MpcacheError(
                f"Training needs two {what} or more, and the training split of {self.path} has "
                f"{len(trained)}. Check the layout of the source."
            )

    @classmethod
    def of_cache(cls, path: Path) -> Self:
        cache = Cache(path)
        return cls(
            path=path,
            dataset=cache.catalog.dataset,
            backbone=cache.layout.backbone,
            shape=cache.layout.shape,
            samples=cache.catalog.samples,
            embedded_backbone=cache.store.embedded_weights(cache.catalog),
            cache=cache,
        )

    def items(self, split: str) -> list[Item]:
        return [item for item in self.dataset.items if item.split == split]

    def warnings(self) -> list[str]:
        untuned = [] if self.items("val") else ["There is no validation split, so nothing is tuned."]
        return audit(self.dataset) + untuned

    def report_warnings(self) -> list[str]:
        """The terminal has shown the skipped files when they were found."""
        skipped = [f"{skip.path} ({skip.reason})" for skip in self.dataset.skipped]
        return self.warnings() + [f"Files that were skipped: {some_of(skipped)}."] * bool(skipped)

    def contender(self, head: str, tuning: str | None, trials: list[Trial]) -> Contender:
        return Contender(
            cache=str(self.path),
            backbone=self.backbone,
            dataset=self.dataset,
            head=head,
            tuning=tuning,
            trials=trials,
        )
