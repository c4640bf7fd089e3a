"""Making, resuming or updating a cache: list the images, write the catalog, then compute the missing rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from mpcache.backbones.loading import load_backbone, restore_backbone
from mpcache.cache.catalog import Catalog, Views
from mpcache.cache.codec import Basis
from mpcache.cache.layout import LAST, Layout
from mpcache.cache.reader import store_at
from mpcache.cache.rows import RowFiles
from mpcache.cache.store import Store
from mpcache.config.inputs import SourceConfig
from mpcache.config.jobs import CacheConfig, ExtractConfig
from mpcache.data.checks import dataset_warnings, refuse_lost_classes, refuse_skipped, report_skipped
from mpcache.data.dataset import Dataset
from mpcache.data.groups import describe_groups
from mpcache.data.images.loader import Flaws
from mpcache.data.images.workers import Decoders
from mpcache.data.labels import unify_labels
from mpcache.data.scan import scan
from mpcache.data.sources import Source
from mpcache.data.splits import HoldOut, announce_splits
from mpcache.errors import MpcacheError
from mpcache.extraction.defaults import apply_settings, choose_settings
from mpcache.extraction.existing import ExistingCache, is_audit_table, read_source
from mpcache.extraction.pools import Listed, random_picks, with_earlier_images, with_picks
from mpcache.extraction.rows import fill_rows
from mpcache.extraction.update import (
    Work,
    begin_update,
    catalog_to_resume,
    finish_update,
    is_unrelated,
    regroup,
)
from mpcache.runs.run import Run
from mpcache.runtime import files
from mpcache.runtime.devices import Hardware, extraction_precision
from mpcache.runtime.display import blocks_text
from mpcache.runtime.progress import warn
from mpcache.runtime.ranks import launched_ranks
from mpcache.specs import BackboneSpec, Json, require_blocks


class Template(NamedTuple):
    """What `extract --like` takes from a run or a cache."""

    backbone: BackboneSpec
    weights: bytes | None
    blocks: list[int]
    bases: dict[int, Basis]  # by block; the last may have its number, or be LAST

    @classmethod
    def load(cls, path: Path) -> Self:
        if files.is_cache_path(path):
            store = store_at(path)
            catalog = store.read_catalog()
            layout = catalog.layout
            return cls(layout.backbone, store.embedded_weights(catalog), layout.block_numbers, catalog.bases)
        run = Run.load(path)
        if run.backbone.reads_text:
            raise MpcacheError(f"{path} reads text, which is not cached.")
        bases = dict(zip(run.blocks or [LAST], run.bases, strict=False))
        return cls(run.backbone, run.embedded_backbone, run.needed_blocks, bases)


class Extraction:
    """Building it reads the source and loads the backbone. Nothing is written until `run`.

    Before that, a caller may refuse the work, or change the `config` for the same backbone.
    """

    def __init__(
        self,
        source: Source,
        config: ExtractConfig,
        store: Store,
        hardware: Hardware,
        decoders: Decoders,
        like: Template | None,
    ) -> None:
        self.store = store
        self.hardware = hardware
        self._decoders = decoders
        self._given_bases = like.bases if like else {}
        self._started = time.perf_counter()
        # Only the first rank holds the images' table.
        self.dataset = Dataset(Path(), [])
        self._earlier: Catalog | None = None
        self._source_record = Json()
        self._source = source
        self._is_named_pool = bool(config.cache.unlabelled)  # by the user, and not only by the cache

        existing = None if config.execution.force else hardware.ranks.on_first(self._open_existing)
        self.config = existing.complete(config, source) if existing else config
        if hardware.ranks.is_first:
            read = existing.read_source if existing else read_source
            self.dataset, self._source_record = read(source, self.config)
        if like:
            self.backbone = restore_backbone(like.backbone, like.weights)
        else:
            self.backbone = existing.backbone(self.config) if existing else load_backbone(config.backbone)
        hardware.ranks.require_same(self.backbone.spec.weights_hash, f"weights for {self.backbone.spec.name}")
        self.chooses_defaults = not (existing or like)
        self.keeps_pool = True  # if not, the images without a label are skipped
        self.resumes = False  # if set, --force keeps even a finished cache that has the same settings

    @cached_property
    def readable(self) -> Dataset:
        """The images whose headers can be read, with their hashes."""
        earlier = self._earlier.dataset if self._earlier else None
        listed = self.dataset.with_pool_kept() if self.keeps_pool else replace(self.dataset, pool=[])
        whole = replace(listed, items=listed.everything, pool=[])
        scanned = scan(whole, self.backbone.spec.preprocessing, self._decoders, earlier)
        dataset = scanned.with_everything(scanned.items)
        strict = self.config.execution.strict
        any_left = bool(dataset.items) and dataset.is_unlabelled == listed.is_unlabelled
        refuse_skipped(dataset, dataset.skipped, strict=strict, any_left=any_left)
        refuse_lost_classes(self.dataset, dataset)
        return dataset

    def check(self) -> None:
        """Refuse a size or a block that the backbone cannot have, and a cache that --force cannot replace."""
        self.layout(self.config.cache)
        if self.config.execution.force:
            self.store.recover()
            self.store.require_replaceable()

    def run(self) -> Json:
        ranks = self.hardware.ranks
        layout = self.layout(self.config.cache)  # it refuses a size or a block before the files are read
        if self.chooses_defaults:
            apply_settings(self.backbone, ranks.on_first(self._choose_settings))
        blank = self._blank_catalog(replace(layout, backbone=self.backbone.spec))
        work = ranks.on_first(lambda: self._begin(blank))
        flaws = Flaws()
        provisional = self._fill(work, flaws)
        final = ranks.on_first(lambda: regroup(self.store, provisional))
        # Images that have moved to training may need views.
        catalog = self._fill(final, Flaws()) if len(final.pending) else final.catalog
        stored = catalog.dataset
        warnings = dataset_warnings(stored) + flaws.warnings()
        if ranks.is_first:
            announce_splits(stored, catalog.hold_out)
            report_skipped(stored.skipped)
            warn(warning for warning in warnings if warning not in work.warnings)
        extracted = len(catalog.items_in(np.concatenate([work.pending, final.pending])))
        return {
            "cache": str(self.store.path),
            "images": len(stored.everything),
            "unlabelled": len(stored.unlabelled),
            "extracted": extracted,
            "reused": len(stored.everything) - extracted,
            "skipped": [skip._asdict() for skip in stored.skipped],
            "blocks": catalog.layout.block_numbers,
            "layout": stored.layout,
            "classes": stored.classes,
            "splits": stored.split_sizes,
            "groups": describe_groups(stored),
            "warnings": warnings,
            "seconds": time.perf_counter() - self._started,
        }

    def _fill(self, work: Work, flaws: Flaws) -> Catalog:
        """Compute the pending rows, and return the catalog without the images that proved unreadable."""
        ranks = self.hardware.ranks
        planned = replace(work.catalog, dataset=work.catalog.dataset.located(memory=self._source.memory))
        self.store.share(ranks.each)
        row_files = RowFiles(self.store, planned)
        batch_size = self.config.cache.batch_size
        strict = self.config.execution.strict
        filled = fill_rows(
            row_files, work.pending, self.backbone, self.hardware, self._decoders, batch_size, strict
        )
        unreadable: dict[bytes, str] = {}
        for of_rank in ranks.gather(filled):
            unreadable |= of_rank.unreadable
            flaws.add(of_rank.flaws)
        return ranks.on_first(lambda: finish_update(self.store, planned, self.dataset, unreadable))

    def _begin(self, blank: Catalog) -> Work:
        force = self.config.execution.force
        earlier = catalog_to_resume(self.store, blank, self.resumes) if force else self._earlier
        dataset = self._with_earlier_images(None if force else earlier)
        return begin_update(self.store, blank, earlier, dataset, self.backbone, self.hardware.device, force)

    def _with_earlier_images(self, earlier: Catalog | None) -> Dataset:
        dataset = self.readable
        at_random = random_picks(self._source)
        if at_random is not None:
            dataset = with_picks(dataset, at_random, earlier.dataset if earlier else Dataset(Path(), []))
        if not earlier or (dataset.is_unlabelled and earlier.dataset.is_unlabelled):
            return dataset
        if at_random is not None:
            merged = with_earlier_images(dataset, earlier.dataset, Listed.PICKS)
            options = self._source_record.get("options", {}) | self.config.requested
            reading = SourceConfig.build(options | {"task": merged.task.name})
            unify_labels(merged, f"{self._source}, with the cache's labels,", reading)
            return merged
        if is_unrelated(earlier, dataset) and not self._is_named_pool:
            return dataset
        listed = Listed.AUDITED if is_audit_table(self._source) else Listed.OWN
        return with_earlier_images(dataset, earlier.dataset, Listed.POOL if dataset.is_unlabelled else listed)

    def _open_existing(self) -> ExistingCache | None:
        self.store.recover()
        if files.is_vacant(self.store.local):
            return None
        self._earlier = self.store.read_catalog()
        return ExistingCache.of(self.store, self._earlier)

    def _choose_settings(self) -> Json:
        return choose_settings(self.readable, self.backbone, self.config.requested, self.hardware.device)

    def layout(self, cache: CacheConfig) -> Layout:
        backbone = self.backbone
        layout = Layout(
            backbone=backbone.spec,
            shape=backbone.measure(),
            precision=extraction_precision(cache.precision, self.hardware.device, backbone.fits_float16),
            dtype=cache.dtype,
            summary_only=bool(cache.summary_only),
        )
        if not cache.blocks:
            return layout
        depth = len(backbone.blocks)
        require_blocks(cache.blocks, depth, backbone.spec.name)
        middle = set(cache.blocks) - {depth}  # the last block's output is kept as `tokens`
        # Found later, this would leave an existing cache with a block that can never be finished.
        if middle and layout.block_dtype == "float16" and backbone.overflows_float16(middle):
            raise MpcacheError(
                f"The output of {blocks_text(sorted(middle))} of {backbone.spec.name} overflows float16. "
                "Name other blocks, or make a new cache with --dtype float32."
            )
        return replace(layout, blocks=backbone.measure_blocks(middle), depth=depth)

    def _blank_catalog(self, layout: Layout) -> Catalog:
        """A catalog with the settings of the cache, and no images yet."""
        cache = self.config.cache
        given = {
            LAST if block == layout.depth else block: basis for block, basis in self._given_bases.items()
        }
        return Catalog(
            layout=layout,
            bases={block: given[block] for block in layout.projected_blocks if block in given},
            dataset=Dataset(Path(), []),
            hold_out=HoldOut(fraction=float(self.config.reading.val_fraction), seed=cache.seed),
            views=Views(count=cache.views, seed=cache.seed, flip=cache.flip),
            row_keys=[],
            weights_checksum=None,
            source=self._source_record,
        )


@contextmanager
def start_extraction(
    source: Source, config: ExtractConfig, path: Path, like: Template | None = None
) -> Iterator[Extraction]:
    """Join any other ranks, and hold the cache's lock for the block."""
    store = store_at(path)
    with launched_ranks() as ranks:
        if ranks.machines() > 1 and not store.safe_across_machines:
            raise MpcacheError(
                f"HDF5 cannot be written safely from several machines. Use Zarr: -o {path.stem}.zarr"
            )
        hardware = Hardware.of(config.execution, ranks)
        with (
            ranks.entered_on_first(store.writing(config.execution.force)),
            Decoders(hardware.workers, hardware.is_accelerated) as decoders,
        ):
            yield Extraction(source, config, store, hardware, decoders, like)
