"""What a run is trained on: a dataset and a backbone, with the cached features or the backbone itself."""

import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from mpcache.cache.codec import Basis
from mpcache.cache.reader import Cache
from mpcache.config.training import TrainConfig
from mpcache.data.checks import dataset_warnings, seen_before
from mpcache.data.dataset import Dataset, Item, short_hashes
from mpcache.data.groups import describe_groups
from mpcache.errors import MpcacheError, shortlist
from mpcache.heads import HEADS
from mpcache.heads.building import build_head, require_task
from mpcache.heads.head import Head
from mpcache.metrics.lookalikes import grouped_dataset
from mpcache.runs.run import Run
from mpcache.runtime.devices import Hardware
from mpcache.runtime.display import blocks_text
from mpcache.specs import BackboneSpec, FeatureShape, require_blocks
from mpcache.training.cached_split import JoinedBlocks
from mpcache.training.scoring import Split

if TYPE_CHECKING:  # training from a cache does without timm, which is slow to import
    from mpcache.backbones.backbone import Backbone

SMALLEST_RELATIVE_SPREAD = 1e-5  # of a regression's target; float32 resolves a hundredth of that
MOSTLY_GROUPED = 0.4  # of the training images; chance alone puts up to a third among look-alikes
FEWEST_FOR_NOVELTY = 500
PER_CLASS_FOR_NOVELTY = 20

Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class TrainingData:
    path: Path
    dataset: Dataset
    backbone: BackboneSpec
    shape: FeatureShape
    embedded_backbone: bytes | None
    cache: Cache | None = None
    blocks: tuple[int, ...] = ()  # those that a head reads, with this `shape`; empty for the last alone
    model: "Backbone | None" = None  # for a training that runs the backbone
    earlier: Run | None = None  # the run that training continues from
    results: dict[Hashable, Any] = field(default_factory=dict)  # what candidates on these features share
    tokenizer: str | None = None  # as JSON; only text has this, and a count of the texts that it truncates
    truncated: int | None = None

    def __post_init__(self) -> None:
        trained = {item.label for item in self.dataset.split("train")}
        if len(trained) < 2:
            what = "classes" if self.dataset.task.has_one_label else "different labels"
            raise MpcacheError(
                f"Training needs two {what} or more, and the training split of {self.path} has "
                f"{len(trained)}. Check the layout of the source."
            )
        if not self.dataset.task.has_classes:
            self._require_resolvable_targets()

    @classmethod
    def of_cache(cls, path: Path) -> Self:
        cache = Cache(path)
        cache.require_labels()
        return cls(
            path=path,
            dataset=grouped_dataset(cache),
            backbone=cache.layout.backbone,
            shape=cache.layout.shape,
            embedded_backbone=cache.embedded_weights(),
            cache=cache,
        )

    @property
    def trial_input(self) -> np.ndarray:
        """One input, by which to judge the time and the memory of a step."""
        size = (1, *self.backbone.preprocessing.shape)
        return np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)

    @property
    def novelty_sample(self) -> int:
        """How many images of each split fit a tuned model's novelty score. This saves most of a pass."""
        return max(FEWEST_FOR_NOVELTY, PER_CLASS_FOR_NOVELTY * len(self.dataset.classes))

    @property
    def holds_out_subjects(self) -> bool:
        """Whether mpcache's validation split takes whole subjects from training, or those of `suggest`."""
        if any(item.batch and item.auto_split for item in self.dataset.split("val")):
            return True
        drawn = sum(item.auto_split for item in self.dataset.items)
        groups = describe_groups(self.dataset) if drawn and self.dataset.split("val") else None
        return groups is not None and groups["images"] >= MOSTLY_GROUPED * drawn

    def shared(self, key: tuple[Hashable, ...], compute: Callable[[], Result]) -> Result:
        """Compute something once for all the candidates on these blocks."""
        key = (*key, self.blocks)
        if key not in self.results:
            self.results[key] = compute()
        return self.results[key]

    def head_lr(self, head: Head) -> float:
        """The default learning rate of a new head beside a tuning."""
        return head.learning_rate

    def open_texts(self, items: list[Item], hardware: Hardware, is_tuned: bool) -> Split:
        raise NotImplementedError

    def with_dataset(self, dataset: Dataset) -> Self:
        """Some of the same images, or the same in other splits."""
        return replace(self, dataset=dataset, results={})

    def with_blocks(self, numbers: Sequence[int]) -> Self:
        """The same images, with the features of these cached blocks."""
        assert self.cache
        layout = self.cache.layout
        wanted = tuple(sorted(set(numbers)))
        depth = layout.depth or self._depth()
        require_blocks(wanted, depth, self.backbone.name)
        if missing := [number for number in wanted if number not in (*layout.block_numbers, depth)]:
            raise MpcacheError(
                f"{self.path} lacks {blocks_text(missing)}. Run its `mpcache extract` command again with "
                f"--blocks {','.join(map(str, missing))}, which keeps all that it has."
            )
        if wanted == (depth,):
            return self
        return replace(self, blocks=wanted, shape=JoinedBlocks(self.cache, wanted).shape)

    def bases_for(self, config: TrainConfig) -> list[Basis]:
        """The axes that this model's tokens are on, if they come from a compact cache."""
        if not self.cache or config.runs_backbone or not HEADS[config.head].reads_tokens:
            return []
        return self.cache.catalog.bases_for(self.blocks)

    def new_head(self, config: TrainConfig) -> Head:
        """An untrained head. One that cannot work on this data is refused."""
        require_task(config.head, self.dataset.task.name)
        options = config.head_options.given()
        classes = len(self.dataset.classes)
        shape = self.shape.projected() if self.bases_for(config) else self.shape
        head = build_head(config.head, shape, classes, options, config.seed, config.init_std)
        if self.bases_for(config) and not config.init_std:
            head.start_on_axes()
        cache = None if config.runs_backbone else self.cache
        if head.reads_tokens and cache and (not self.blocks or cache.layout.depth in self.blocks):
            cache.require_tokens()
        return head

    def training_items(self, with_validation: bool) -> list[Item]:
        """The images that the final model learns from."""
        return self.dataset.split("train") + (self.dataset.split("val") if with_validation else [])

    def trained_on(self, with_validation: bool) -> np.ndarray:
        hashes = short_hashes(item.content for item in self.training_items(with_validation))
        return np.union1d(hashes, self.earlier.trained_on) if self.earlier else np.unique(hashes)

    def untrained_classes(self, with_validation: bool) -> list[str]:
        task = self.dataset.task
        labels = {item.label for item in self.training_items(with_validation)}
        trained = {name for label in labels for name in task.names_in(label)}
        return [name for name in self.dataset.classes if task.has_classes and name not in trained]

    def warnings(self, is_balanced: bool) -> list[str]:
        warnings = dataset_warnings(self.dataset, is_balanced)
        if not self.dataset.split("val"):
            warnings.append("There is no validation split to choose settings or to calibrate on.")
        if self.earlier:
            warnings += seen_before(
                self.dataset.items, self.earlier.trained_on, "The run given to --init", self.dataset.noun
            )
        return warnings

    def report_warnings(self, is_balanced: bool) -> list[str]:
        """The report also lists the skipped files, which the terminal showed when they were found."""
        warnings = self.warnings(is_balanced)
        if skipped := [f"{skip.path} ({skip.reason})" for skip in self.dataset.skipped]:
            warnings.append(f"Files that were skipped: {shortlist(skipped)}.")
        if self.cache and self.dataset.pool:
            pool = [item.path for item in self.dataset.pool]
            warnings.append(f"Images that have no label, and so play no part: {shortlist(pool, 3)}.")
        return warnings

    def _depth(self) -> int:
        from mpcache.backbones.loading import restore_backbone

        return len(restore_backbone(self.backbone, self.embedded_backbone).blocks)

    def _require_resolvable_targets(self) -> None:
        columns = np.array([json.loads(item.label) for item in self.dataset.split("train")]).T
        for name, values in zip(self.dataset.classes, columns, strict=True):
            if np.ptp(values) and values.std() < SMALLEST_RELATIVE_SPREAD * abs(values.mean()):
                raise MpcacheError(
                    f"{name} varies by only {values.std():.3g} around {values.mean():.10g}, which a float32 "
                    "model cannot tell apart. Subtract a constant from it in the table."
                )
