"""Making, resuming or updating a cache: list the images, write the catalog, then compute the missing rows."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpcache import files
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import load_backbone
from mpcache.cache.catalog import Catalog, Views
from mpcache.cache.formats import store_at
from mpcache.cache.layout import Layout
from mpcache.cache.row_files import RowFiles
from mpcache.config.inputs import BackboneConfig
from mpcache.config.jobs import ExtractConfig
from mpcache.data.checks import dataset_warnings
from mpcache.data.dataset import Dataset
from mpcache.data.image_warnings import flaw_warnings, narrow_range_warnings
from mpcache.data.intensity import widest
from mpcache.data.skipped import report_skipped
from mpcache.data.splits import HoldOut
from mpcache.data.workers import Decoders
from mpcache.devices import Hardware, resolve_precision
from mpcache.errors import MpcacheError
from mpcache.extraction.existing import ExistingCache, read_source
from mpcache.extraction.rows import fill_rows
from mpcache.extraction.update import begin_update, finish_update
from mpcache.figures import blocks_text
from mpcache.progress import warn
from mpcache.ranks import launched_ranks
from mpcache.specs import Json, require_blocks

# Sees the work before anything is written. It may refuse, or return another config for the same backbone.
Review = Callable[[ExtractConfig, Dataset, Backbone], ExtractConfig]


def extract_features(
    config: ExtractConfig,
    path: Path,
    review: Review | None = None,
    load: Callable[[BackboneConfig], Backbone] | None = None,
) -> Json:
    started, store, execution = time.perf_counter(), store_at(path), config.execution
    with launched_ranks() as ranks, ExitStack() as held:
        if ranks.machines() > 1 and not store.safe_across_machines:
            raise MpcacheError(
                f"HDF5 cannot be written safely from several machines. Use Zarr: -o {path.stem}.zarr"
            )
        hardware = Hardware.of(execution, ranks)
        ranks.on_first(lambda: held.enter_context(files.sole_writer(path)))
        existing = None if execution.force else ranks.on_first(lambda: ExistingCache.of(store))
        config = existing.complete(config) if existing else config
        dataset, source_record = Dataset(Path(), []), Json()  # only the first rank lists the images
        if ranks.is_first:
            dataset, source_record = existing.read_source(config) if existing else read_source(config)
        backbone = existing.backbone(config) if existing else (load or load_backbone)(config.backbone)
        ranks.require_same(backbone.spec.weights_hash, f"weights for {backbone.spec.name}")

        config = review(config, dataset, backbone) if review else config
        blank = _blank_catalog(config, backbone, hardware, source_record)
        decoders = held.enter_context(Decoders(hardware.workers, hardware.is_accelerated))
        work = ranks.on_first(lambda: begin_update(store, blank, dataset, backbone, execution, decoders))
        row_files = RowFiles(store, work.catalog)
        shares = ranks.gather(
            fill_rows(
                row_files,
                work.pending,
                backbone,
                hardware,
                decoders,
                config.cache.batch_size,
                execution.strict,
            )
        )
        unreadable = {content: reason for share in shares for content, reason in share.unreadable.items()}
        catalog = ranks.on_first(lambda: finish_update(store, work.catalog, unreadable))

    stored = catalog.dataset
    warnings = dataset_warnings(stored) + narrow_range_warnings(widest(share.used_range for share in shares))
    warnings += flaw_warnings({path: flaw for share in shares for path, flaw in share.flaws.items()})
    if ranks.is_first:
        report_skipped(stored.skipped)
        warn(warning for warning in warnings if warning not in work.warnings)
    extracted = len(catalog.items_in(work.pending))
    return {
        "cache": str(path),
        "images": len(stored.items),
        "extracted": extracted,
        "reused": len(stored.items) - extracted,
        "skipped": [skip._asdict() for skip in stored.skipped],
        "blocks": catalog.layout.block_numbers,
        "layout": stored.layout,
        "classes": stored.classes,
        "splits": stored.split_sizes,
        "warnings": warnings,
        "seconds": time.perf_counter() - started,
    }


def _blank_catalog(
    config: ExtractConfig, backbone: Backbone, hardware: Hardware, source_record: Json
) -> Catalog:
    """A catalog with the settings of the cache, and no images yet."""
    cache = config.cache
    layout = Layout(
        backbone=backbone.spec,
        shape=backbone.measure(),
        precision=resolve_precision(cache.precision, hardware.device),
        dtype=cache.dtype,
        summary_only=bool(cache.summary_only),
    )
    if cache.blocks:
        depth = len(backbone.blocks)
        require_blocks(cache.blocks, depth, backbone.spec.name)
        middle = set(cache.blocks) - {depth}  # the last block's output is kept as `tokens`
        layout = replace(layout, blocks=backbone.measure_blocks(middle), depth=depth)
        # Found later, this would leave an existing cache with a block that can never be finished.
        if middle and layout.block_dtype == "float16" and backbone.overflows_float16(middle):
            raise MpcacheError(
                f"The output of {blocks_text(sorted(middle))} of {backbone.spec.name} overflows float16. "
                "Name other blocks, or make a new cache with --dtype float32."
            )
    return Catalog(
        layout=layout,
        dataset=Dataset(Path(), []),
        hold_out=HoldOut(fraction=float(config.reading.val_fraction), seed=cache.seed),
        views=Views(count=cache.views, seed=cache.seed, flip=cache.flip),
        row_keys=[],
        samples=np.zeros(0),
        weights_checksum=None,
        source=source_record,
    )
