"""Computing the rows that a cache lacks: decoding, the backbone and the disk all work at once.

Features depend slightly on the size of their batch. So a batch is a fixed range of rows, whatever was
done before, and a resumed extraction repeats an undisturbed one bit for bit. Ranks take whole chunks,
so no two of them write one Zarr file.

A CPU computes the two halves of a batch at once, each on half of PyTorch's threads. Threads that share one
operation all wait whenever another program takes the core of one; the halves meet only at the batch's end.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mpcache.backbones.backbone import Backbone
from mpcache.cache.codec import Basis, to_integers
from mpcache.cache.layout import LAST, Layout, Part, feature_arrays
from mpcache.cache.rows import Arriving, BackgroundWriter, RowFiles
from mpcache.data.checks import refuse_skipped
from mpcache.data.dataset import Skipped
from mpcache.data.images.loader import Flaws, Loaded, Loader, Request, augment
from mpcache.data.images.workers import Decoders
from mpcache.errors import MpcacheError
from mpcache.features import block_features
from mpcache.runtime.devices import Hardware, backbone_batch_size, computing_in
from mpcache.runtime.host import keep_freed_memory
from mpcache.runtime.progress import progress
from mpcache.runtime.ranks import Ranks

STREAMS = 2
PEAKS = "peaks"


@contextmanager
def cpu_streams(device: torch.device) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` that runs on the streams, or the plain one if the threads cannot be shared equally."""
    threads = torch.get_num_threads()
    if device.type != "cpu" or threads % STREAMS:
        yield map
        return
    all_started = threading.Barrier(STREAMS)  # so that each thread takes one of the calls

    def set_threads(_: int) -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(threads // STREAMS)
        all_started.wait()

    with ThreadPoolExecutor(STREAMS) as pool:
        try:
            list(pool.map(set_threads, range(STREAMS)))
        finally:
            all_started.abort()  # after Ctrl-C, a thread may be waiting alone
            torch.set_num_threads(threads)  # the latest count is also the one that new threads start with
        yield pool.map


class Encoder:
    """Runs the backbone on a batch of pixels, and converts the features to the cache's storage type."""

    def __init__(
        self, backbone: Backbone, layout: Layout, device: torch.device, bases: dict[int, Basis]
    ) -> None:
        keep_freed_memory()
        self._bases = {
            block: [torch.tensor(values).to(device) for values in basis] for block, basis in bases.items()
        }
        self.backbone = backbone.to(device)
        self.layout = layout
        self.device = device
        if device.type == "cuda":
            self._upload = torch.cuda.Stream(device)
            self._download = torch.cuda.Stream(device)
        self._held = ExitStack()

    def __enter__(self) -> Self:
        self._map = self._held.enter_context(cpu_streams(self.device))
        return self

    def __exit__(self, *details: object) -> None:
        self._held.close()

    @torch.inference_mode()
    def start(self, pixels: np.ndarray, paths: Sequence[str], parts: list[Part]) -> Arriving:
        """Start computing these parts, and return a function that waits for them. Batches can overlap."""
        images = torch.from_numpy(pixels)
        copied = None
        if self.device.type == "cuda":
            computing = torch.cuda.current_stream(self.device)
            with torch.cuda.stream(self._upload):
                images = images.pin_memory().to(self.device, non_blocking=True)
            computing.wait_stream(self._upload)
            images.record_stream(computing)
            on_device = self._encode(images, parts)
            self._download.wait_stream(computing)
            with torch.cuda.stream(self._download):  # a non-blocking copy to the host lands in pinned memory
                stored = {name: values.to("cpu", non_blocking=True) for name, values in on_device.items()}
            for values in on_device.values():
                values.record_stream(self._download)
            copied = self._download.record_event()
        elif self.device.type == "cpu":  # always in halves, so that the features do not depend on the streams
            halves = list(self._map(partial(self._encode, parts=parts), images.chunk(STREAMS)))
            stored = {name: torch.cat([half[name] for half in halves]) for name in halves[0]}
        else:
            on_device = self._encode(images.to(self.device), parts)
            stored = {name: values.cpu() for name, values in on_device.items()}

        def arrive() -> dict[str, np.ndarray]:
            if copied is not None:
                copied.synchronize()
            self._require_storable(stored[PEAKS].numpy(), paths)
            return {name: stored[name].numpy() for part in parts for name in part.features}

        return arrive

    @torch.inference_mode()  # each stream has its own mode
    def _encode(self, images: Tensor, parts: list[Part]) -> dict[str, Tensor]:
        """Return the parts' arrays, and each image's largest values: overall, and in float16 arrays."""
        layout = self.layout
        numbers = [part.block for part in parts if part.block != LAST]
        with computing_in(layout.precision, self.device):
            outputs = self.backbone.block_outputs(images, numbers) if numbers else {}
            values = {feature_arrays(number).tokens: output for number, output in outputs.items()}
            if layout.part(LAST) in parts:  # when blocks are added to a cache, the later ones need not run
                last = max(numbers, default=0)
                features = self.backbone.forward_from(outputs[last], last) if last else self.backbone(images)
                values |= features._asdict()
        peaks = {name: array.abs().flatten(1).amax(dim=1).float() for name, array in values.items()}
        prefixes = {block.number: block.prefix for block in layout.blocks}
        for block, _, stored_names in parts:
            names = feature_arrays(block)
            if names.scales not in stored_names:
                continue
            tokens = values[names.tokens].float()
            if block != LAST:
                values[names.summary], tokens = block_features(tokens, prefixes[block])
            if block in self._bases:
                mean, axes = self._bases[block]
                with computing_in("fp32", self.device):
                    tokens = (tokens - mean) @ axes
            values[names.tokens], values[names.scales] = to_integers(tokens)
        stored = {
            name: values[name].to(getattr(torch, array.dtype.name)).contiguous()
            for name, array in layout.features.items()
            if name in values
        }
        overall = torch.stack(list(peaks.values())).amax(dim=0)
        halves = [peaks[name] for name, array in stored.items() if array.dtype == torch.float16]
        of_halves = torch.stack([torch.zeros_like(overall), *halves]).amax(dim=0)
        return stored | {PEAKS: torch.stack([overall, of_halves], dim=1)}

    def _require_storable(self, peaks: np.ndarray, paths: Sequence[str]) -> None:
        finite = np.isfinite(peaks).all(axis=1)
        if not finite.all():
            remedy = "Check the weights of the backbone"
            if self.layout.precision == "fp16":
                remedy = "They overflow fp16: use --precision bf16 or fp32"
            raise MpcacheError(
                f"The features of {paths[finite.argmin()]} are not finite. "
                f"{remedy}, and start again with --force."
            )
        if peaks[:, 1].max() > float(np.finfo(np.float16).max):
            raise MpcacheError(
                f"The tokens of {paths[int(peaks[:, 1].argmax())]} reach {peaks[:, 1].max():.3g}, which "
                f"overflows float16. Extract with --dtype float32{'' if self.layout.blocks else ' or int8'}, "
                "and --force."
            )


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
    catalog = row_files.catalog
    device = hardware.device
    batch_size = min(batch_size or backbone_batch_size(device), row_files.chunk_rows)
    ranks = hardware.ranks
    rounds = [
        _batches_of_rank(rows, row_files.chunk_rows, batch_size, ranks)
        for rows in _rounds(pending, row_files, ranks)
    ]
    path_of = {item.content: item.path for item in catalog.dataset.everything}

    def requests(rows: np.ndarray) -> list[Request]:
        keys = (catalog.row_keys[row] for row in rows)
        return [Request(path_of[content], content, view) for content, view in keys]

    view = partial(augment, flip=catalog.views.flip)
    loader = Loader(catalog.dataset.reader, backbone.spec.preprocessing, catalog.views.seed, view)
    sealed = dict(zip(row_files.parts, row_files.sealed(), strict=True))
    filled = Filled()

    def fill(rows: np.ndarray, batch: Loaded, encoder: Encoder, writer: BackgroundWriter) -> None:
        asked = requests(rows)
        skipped = [Skipped(asked[position].path, reason) for position, reason in batch.failures.items()]
        refuse_skipped(catalog.dataset, skipped, strict=strict, any_left=True)
        filled.unreadable |= {asked[position].content: why for position, why in batch.failures.items()}
        filled.flaws.add(batch.flaws)
        if readable := [position for position in range(len(rows)) if position not in batch.failures]:
            parts = [part for part, done in sealed.items() if not done[rows].all()]
            paths = [asked[position].path for position in readable]
            writer.submit(rows[readable], encoder.start(batch.pixels, paths, parts))

    with (
        Encoder(backbone, catalog.layout, device, catalog.bases) as encoder,
        progress("Extracting", sum(len(rows) for batches in rounds for rows in batches)) as advance,
    ):
        for batches in rounds:
            with BackgroundWriter(row_files, batch_size) as writer:
                for rows, batch in zip(
                    batches, decoders.load_ahead(loader, map(requests, batches)), strict=True
                ):
                    fill(rows, batch, encoder, writer)
                    advance(len(rows))
            row_files.store.share(ranks.each)
    return filled


def _rounds(pending: np.ndarray, row_files: RowFiles, ranks: Ranks) -> list[np.ndarray]:
    """Split the rows where a store wants the work so far to be shared."""
    _, starts = np.unique(pending // row_files.chunk_rows, return_index=True)
    chunks = min(row_files.store.chunks_in_a_round * ranks.count, len(pending) + 1)
    return np.split(pending, starts[chunks::chunks])


def _batches_of_rank(pending: np.ndarray, chunk_rows: int, batch_size: int, ranks: Ranks) -> list[np.ndarray]:
    chunks = pending // chunk_rows
    rows = pending[np.isin(chunks, np.unique(chunks)[ranks.rank :: ranks.count])]
    batch_starts = rows - rows % chunk_rows % batch_size
    return np.split(rows, np.flatnonzero(np.diff(batch_starts)) + 1) if len(rows) else []
