"""Finding the principal axes on which a compact cache keeps its tokens."""

import math
import random
from dataclasses import replace

import torch

from mpcache.backbones.backbone import Backbone
from mpcache.cache.catalog import Catalog
from mpcache.cache.codec import Basis
from mpcache.cache.layout import LAST, feature_arrays
from mpcache.data.images.loader import Loader, Request
from mpcache.errors import MpcacheError
from mpcache.extraction.rows import Encoder
from mpcache.features import block_features
from mpcache.metrics.linalg import eigh
from mpcache.runtime.devices import backbone_batch_size
from mpcache.runtime.progress import progress
from mpcache.specs import kept_axes

ENOUGH_TOKENS = 32_768
FEWEST_IMAGES = 128
MOST_IMAGES = 256


def find_bases(catalog: Catalog, backbone: Backbone, device: torch.device) -> dict[int, Basis]:
    """Return the bases that the catalog still lacks, from a sample of its training images."""
    layout = replace(catalog.layout, dtype="float32")
    wanted = [block for block in catalog.layout.projected_blocks if block not in catalog.bases]
    if not wanted:
        return {}
    dataset = catalog.dataset
    training = [item for item in dataset.everything if item.split in ("", "train")]
    contents = {item.content: item.path for item in training or dataset.items}
    count = min(
        max(FEWEST_IMAGES, math.ceil(ENOUGH_TOKENS / layout.shape.tokens)), MOST_IMAGES, len(contents)
    )
    sample = [Request(contents[key], key) for key in random.Random(0).sample(sorted(contents), count)]
    loader = Loader(dataset.reader, backbone.spec.preprocessing)
    prefixes = {block.number: block.prefix for block in layout.blocks}
    moments: dict[int, torch.Tensor] = {}
    size = backbone_batch_size(device)
    with Encoder(backbone, layout, device, {}) as encoder, progress("Finding the axes", count) as advance:
        for start in range(0, count, size):
            requests = sample[start : start + size]
            batch = loader.load(requests)
            advance(len(requests))
            paths = [request.path for place, request in enumerate(requests) if place not in batch.failures]
            if not paths:
                continue
            arrays = encoder.start(batch.pixels, paths, [layout.part(block) for block in wanted])()
            for block in wanted:
                tokens = torch.from_numpy(arrays[feature_arrays(block).tokens])
                if block != LAST:
                    tokens = block_features(tokens, prefixes[block]).tokens
                # A last column of ones gives the sums and the count in the same product.
                rows = torch.nn.functional.pad(tokens.flatten(0, 1).double(), (0, 1), value=1)
                moments[block] = moments.get(block, 0) + rows.T @ rows
    if not moments:
        raise MpcacheError(f"None of {count} images of {dataset.root} can be read, such as {sample[0].path}.")
    return {block: _basis(sums) for block, sums in moments.items()}


def _basis(sums: torch.Tensor) -> Basis:
    moments = sums / sums[-1, -1]
    mean = moments[-1, :-1]
    _, axes = eigh(moments[:-1, :-1] - torch.outer(mean, mean))
    largest = axes.flip(1)[:, : kept_axes(len(mean))]
    return Basis(mean.float().numpy(), largest.float().contiguous().numpy())
