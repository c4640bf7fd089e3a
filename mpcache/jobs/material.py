"""What a run is trained on: a dataset and a backbone, from a cache or from the user's arguments."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.data.audit import audit, seen_before
from mpcache.data.dataset import Dataset, Item, short_hashes
from mpcache.data.few_shot import short_classes
from mpcache.errors import MpcacheError, some_of
from mpcache.report.standings import Contender, Trial
from mpcache.specs import CLASSIFICATION, REGRESSION, BackboneSpec, FeatureShape
from mpcache.training.runs import Run

SMALLEST_RELATIVE_SPREAD = 1e-5  # of a regression's target; float32 resolves a hundredth of that


@dataclass(frozen=True, kw_only=True)
class Material:
    path: Path
    dataset: Dataset
    backbone: BackboneSpec
    shape: FeatureShape
    samples: np.ndarray
    embedded_backbone: bytes | None
    cache: Cache | None = None
    earlier: Run | None = None  # the run that training continues from
    shots: int | None = None
    may_share_images: bool = True  # as samples in the run, and as thumbnails in its report

    def __post_init__(self) -> None:
        trained = {item.label for item in self.items("train")}
        if len(trained) < 2:
            what = "classes" if self.dataset.task == CLASSIFICATION else "different labels"
            raise MpcacheError(
                f"Training needs two {what} or more, and the training split of {self.path} has "
                f"{len(trained)}. Check the layout of the source."
            )
        if self.dataset.task == REGRESSION:
            self._require_resolvable_targets()

    @classmethod
    def of_cache(cls, path: Path) -> Self:
        cache = Cache(path)
        return cls(
            path=path,
            dataset=cache.catalog.dataset,
            backbone=cache.layout.backbone,
            shape=cache.layout.shape,
            samples=cache.catalog.samples,
            embedded_backbone=cache.embedded_weights(),
            cache=cache,
        )

    def items(self, split: str) -> list[Item]:
        return [item for item in self.dataset.items if item.split == split]

    def training_items(self, is_refitted: bool) -> list[Item]:
        """The images that the final model learns from."""
        return self.items("train") + (self.items("val") if is_refitted else [])

    def trained_on(self, is_refitted: bool) -> np.ndarray:
        own = short_hashes(item.content for item in self.training_items(is_refitted))
        return np.union1d(own, self.earlier.trained_on) if self.earlier else np.unique(own)

    def warnings(self) -> list[str]:
        warnings = audit(self.dataset)
        if self.shots and (short := short_classes(self.dataset, self.shots)):
            warnings.append(f"These classes have fewer than {self.shots} training images: {some_of(short)}.")
        if not self.items("val"):
            warnings.append("There is no validation split to choose settings or to calibrate on.")
        if self.earlier:
            warnings += seen_before(self.dataset.items, self.earlier.trained_on, "The run given to --init")
        return warnings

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
            shows_images=self.may_share_images,
        )

    def _require_resolvable_targets(self) -> None:
        columns = np.array([json.loads(item.label) for item in self.items("train")]).T
        for name, values in zip(self.dataset.classes, columns, strict=True):
            if np.ptp(values) and values.std() < SMALLEST_RELATIVE_SPREAD * abs(values.mean()):
                raise MpcacheError(
                    f"{name} varies by only {values.std():.3g} around {values.mean():.10g}, which a float32 "
                    "model cannot tell apart. Subtract a constant from it in the table."
                )
