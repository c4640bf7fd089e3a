"""Images → cache."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from mpcache import files
from mpcache.backbones.loading import load_backbone
from mpcache.cache.formats import store_at
from mpcache.cache.layout import Layout
from mpcache.cache.row_files import RowFiles
from mpcache.choices import STORAGE_TYPES
from mpcache.data.audit import audit
from mpcache.data.intensity import warn_if_narrow, widest
from mpcache.data.skipped import report_skipped
from mpcache.devices import resolve_device, resolve_precision
from mpcache.errors import MpcacheError, require_between, require_choice, require_seed
from mpcache.files import StrPath
from mpcache.isolation import isolated
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.backbone_arguments import FIXED_BY_EXTRACT, backbone_choice
from mpcache.jobs.cache_update import Wishes, Work, begin_update, finish_update
from mpcache.jobs.filling import Filled, Machinery, fill_rows
from mpcache.jobs.following import following_recipe
from mpcache.jobs.remembered import Remembered, source_record
from mpcache.progress import warn
from mpcache.ranks import launched_ranks
from mpcache.specs import Json

MAX_VIEWS = 1000


@isolated
def extract(
    source: StrPath,
    output: StrPath | None = None,
    *,
    recipe: StrPath | None = None,
    backbone: StrPath | None = None,
    weights: StrPath | None = None,
    img_size: int | None = None,
    resize_mode: str | None = None,
    crop_pct: float | None = None,
    backbone_args: Json | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    window: Sequence[float] | None = None,
    root: StrPath | None = None,
    task: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    label_separator: str | None = None,
    decimal_mark: str | None = None,
    label_case: str | None = None,
    val_fraction: float | None = None,
    seed: int | None = None,
    dtype: str | None = None,
    pool: int | None = None,
    summary_only: bool | None = None,
    views: int | None = None,
    flip: bool | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    strict: bool = False,
    force: bool = False,
) -> Json:
    """Run a frozen backbone over class folders or a label table, and cache its features.

    On an existing cache this resumes or updates it, computing only the images that it lacks, and
    arguments that are left out keep the cache's values. Of a `recipe`,
    it takes the backbone, the preprocessing and how to read the source.
    """
    arguments, started = Arguments(locals()), time.perf_counter()
    require_choice("storage type", dtype or STORAGE_TYPES[0], STORAGE_TYPES)
    require_between(0, MAX_VIEWS, views=views)
    require_seed(seed)
    planned = following_recipe(Arguments(arguments.among(["source", "recipe", "root", *FIXED_BY_EXTRACT])))
    choice = backbone_choice(planned)
    store = store_at(Path(output) if output else files.named_after(Path(source), ".zarr"))
    with launched_ranks() as ranks, ExitStack() as lock:
        if ranks.machines() > 1 and not store.safe_across_machines:
            raise MpcacheError(
                f"HDF5 cannot be written safely from several machines. Use Zarr: -o {store.path.stem}.zarr"
            )
        processor = resolve_device(device, ranks.local_rank)
        machinery = Machinery(device=processor, batch_size=batch_size, workers=workers, ranks=ranks)
        precision_here = resolve_precision(precision, processor)
        ranks.on_first(lambda: lock.enter_context(files.sole_writer(store.path)))
        earlier = None if force else ranks.on_first(lambda: Remembered.of(store))
        if earlier:
            dtype = dtype or earlier.layout.dtype
            summary_only = earlier.layout.summary_only if summary_only is None else summary_only
        dataset, record = None, source_record(planned)
        if ranks.is_first:
            dataset, record = earlier.read_source(planned) if earlier else (planned.source().read(), record)
        model = earlier.backbone(planned) if earlier else load_backbone(choice)
        layout = Layout(
            backbone=model.spec,
            shape=model.measure(),
            precision=precision_here,
            dtype=dtype or STORAGE_TYPES[0],
            summary_only=bool(summary_only),
        )
        ranks.require_same(model.spec.weights_hash, f"weights for {choice.name}")
        wishes = Wishes(
            layout=layout,
            source=record,
            keep_precision=precision == "auto",
            val_fraction=planned.get("val_fraction"),
            seed=seed,
            views=arguments.get("views"),
            flip=arguments.get("flip"),
            strict=strict,
            force=force,
        )

        def begin() -> Work:
            assert dataset is not None
            return begin_update(store, dataset, model, wishes)

        work = ranks.on_first(begin)
        own = fill_rows(RowFiles(store, work.catalog), work.pending, model, machinery, strict=strict)
        shares: list[Filled] = ranks.gather(own)
        unreadable = {content: reason for share in shares for content, reason in share.unreadable.items()}
        catalog = ranks.on_first(lambda: finish_update(store, work.catalog, unreadable))

    stored, warnings = catalog.dataset, audit(catalog.dataset)
    if ranks.is_first:
        report_skipped(stored.skipped)
        warn_if_narrow(widest(share.used_range for share in shares))
        warn(warnings)
    extracted = len(catalog.items_in(work.pending))
    return {
        "cache": str(store.path),
        "images": len(stored.items),
        "extracted": extracted,
        "reused": len(stored.items) - extracted,
        "skipped": [skip._asdict() for skip in stored.skipped],
        "classes": stored.classes,
        "splits": stored.split_sizes,
        "warnings": warnings,
        "seconds": time.perf_counter() - started,
    }
