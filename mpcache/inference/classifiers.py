"""A run or an ONNX file behind one interface."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from mpcache.cache.reader import Cache
from mpcache.data.dataset import Item, Skipped
from mpcache.data.image_warnings import flaw_warnings, narrow_range_warnings
from mpcache.data.intensity import widest
from mpcache.data.loader import Loader, Request
from mpcache.data.samples import SampleReader
from mpcache.data.workers import Decoders
from mpcache.errors import MpcacheError
from mpcache.progress import progress, warn
from mpcache.specs import BackboneSpec
from mpcache.tasks import Task

BATCH_ON_GPU, BATCH_ON_CPU = 64, 8  # `devices` would import torch, which an ONNX file does not need


class Outputs(NamedTuple):
    """What a model gives for a batch of images."""

    values: np.ndarray  # logits, or a regression's values
    novelty: np.ndarray | None = None  # [batch], if the model has that score
    summary: np.ndarray | None = None  # an ONNX file does not give it


class Classifier(Protocol):
    task: Task
    classes: list[str]
    backbone: BackboneSpec
    accelerated: bool
    takes_features: bool
    reads_tokens: bool
    trained_on: np.ndarray
    tokenizer: str | None  # as JSON, if the model reads text

    def from_pixels(self, pixels: np.ndarray) -> Outputs:
        """The pixels are uint8 [batch, height, width, 3]. A model of text takes `Tokenised.batch` instead."""
        ...

    def from_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> Outputs: ...


@runtime_checkable
class BlockReader(Protocol):
    """A classifier that may be able to start from the cached output of middle blocks."""

    needed_blocks: list[int]  # empty if it cannot

    def can_start_in(self, cache: Cache) -> bool: ...

    def from_blocks(self, cache: Cache, items: list[Item]) -> Iterator[Outputs]:
        """Return the outputs of the items in their order, a batch at a time."""
        ...


def batch_size_of(classifier: Classifier) -> int:
    return BATCH_ON_GPU if classifier.accelerated else BATCH_ON_CPU


def classify_files(
    classifier: Classifier, reader: SampleReader, requests: Sequence[Request], skipped: list[Skipped]
) -> Iterator[tuple[list[int], Outputs]]:
    """Yield each batch's positions in `requests` and its outputs. Add unreadable files to `skipped`."""
    if classifier.tokenizer:
        raise MpcacheError("The model reads text, and this takes images.")
    batch_size = batch_size_of(classifier)
    starts = range(0, len(requests), batch_size)
    loader = Loader(reader, classifier.backbone.preprocessing, rule_is_fixed=True)
    used_range = None
    flaws: dict[str, str] = {}
    batches = (requests[start : start + batch_size] for start in starts)
    with (
        Decoders(None, classifier.accelerated) as decoders,
        progress("Classifying", len(requests)) as advance,
    ):
        for start, batch in zip(starts, decoders.load_ahead(loader, batches), strict=True):
            count = len(batch.pixels) + len(batch.failures)
            skipped += [Skipped(requests[start + offset].path, why) for offset, why in batch.failures.items()]
            if readable := [start + offset for offset in range(count) if offset not in batch.failures]:
                yield readable, classifier.from_pixels(batch.pixels)
            used_range = widest([used_range, batch.used_range])
            flaws |= batch.flaws
            advance(count)
    warn(narrow_range_warnings(used_range) + flaw_warnings(flaws))
