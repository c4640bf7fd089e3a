"""Computing the rows that a cache lacks: decoding, the backbone and the disk all work at once.

Features depend slightly on the size of their batch. So a batch is a fixed range of rows, whatever was
done before, and a resumed extraction repeats an undisturbed one bit for bit. Ranks take whole chunks,
so no two of them write one Zarr file.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mpcache.backbones.backbone import Backbone
from mpcache.cache.background_writer import BackgroundWriter
from mpcache.cache.row_files import RowFiles
from mpcache.data.dataset import Skipped
from mpcache.data.geometry import augment
from mpcache.data.loader import Flaws, Loader, Request
from mpcache.data.skipped import refuse_skipped
from mpcache.data.workers import Decoders
from mpcache.devices import Hardware, backbone_batch_size
from mpcache.extraction.encoder import Encoder
from mpcache.progress import progress
from mpcache.ranks import Ranks


@dataclass
class Filled:
    unreadable: dict[bytes, str] = field(default_factory=dict)  # content hash → reason
    flaws: Flaws = field(default_factory=Flaws)


def fill_rows(
    row_files: RowFiles,
    pending: np.ndarray,
    backbone: Backbone,
    hardware: Hardware,
    decoders: Decoders,
    batch_size: int | None = None,
    strict: bool = False,
) -> Filled:
    """Compute and store this rank's share of the pending rows."""
    catalog, device = row_files.catalog, hardware.device
    batch_size = min(batch_size or backbone_batch_size(device), row_files.chunk_rows)
    batches = _own_batches(pending, row_files.chunk_rows, batch_size, hardware.ranks)
    path_of = {item.content: item.path for item in catalog.dataset.items}

    def requests(rows: np.ndarray) -> list[Request]:
        keys = (catalog.row_keys[row] for row in rows)
        return [Request(path_of[content], content, view) for content, view in keys]

    view = partial(augment, flip=catalog.views.flip)
    loader = Loader(catalog.dataset.reader, backbone.spec.preprocessing, catalog.views.seed, view)
    sealed = row_files.sealed()
    filled = Filled()
    with (
        Encoder(backbone, catalog.layout, device) as encoder,
        BackgroundWriter(row_files, batch_size) as writer,
        progress("Extracting", sum(map(len, batches))) as advance,
    ):
        for rows, batch in zip(batches, decoders.load_ahead(loader, map(requests, batches)), strict=True):
            asked = requests(rows)
            skipped = [Skipped(asked[position].path, reason) for position, reason in batch.failures.items()]
            refuse_skipped(catalog.dataset, skipped, strict=strict, any_left=True)
            filled.unreadable |= {asked[position].content: why for position, why in batch.failures.items()}
            filled.flaws.add(batch.flaws)
            if readable := [position for position in range(len(rows)) if position not in batch.failures]:
                parts = [
                    part for part, done in zip(row_files.parts, sealed, strict=True) if not done[rows].all()
                ]
                paths = [asked[position].path for position in readable]
                writer.submit(rows[readable], encoder.start(batch.pixels, paths, parts))
            advance(len(rows))
    return filled


def _own_batches(pending: np.ndarray, chunk_rows: int, batch_size: int, ranks: Ranks) -> list[np.ndarray]:
    chunks = pending // chunk_rows
    own = pending[np.isin(chunks, np.unique(chunks)[ranks.rank :: ranks.count])]
    batch_starts = own - own % chunk_rows % batch_size
    return np.split(own, np.flatnonzero(np.diff(batch_starts)) + 1) if len(own) else []
