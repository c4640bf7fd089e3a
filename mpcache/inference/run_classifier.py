from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from mpcache.cache.reader import Cache
from mpcache.data.dataset import Item
from mpcache.devices import computing_in, resolve_device, resolve_precision
from mpcache.features import BlockOutput, Features
from mpcache.inference.classifiers import Outputs
from mpcache.ranks import Ranks
from mpcache.runs.restoring import restore_features, restore_head, restore_novelty
from mpcache.runs.run import Run
from mpcache.training.cached_inputs import cached_inputs
from mpcache.training.cached_split import CachedSplit
from mpcache.training.network import Network


class RunClassifier:
    def __init__(self, run: Run, device: str, precision: str) -> None:
        self.run = run
        self.device = resolve_device(device)
        self._precision = resolve_precision(precision, self.device)
        self._head = restore_head(self.run).to(self.device)
        self._novelty = (novelty := restore_novelty(self.run)) and novelty.to(self.device)
        self.is_tuned = bool(self.run.tuning)
        self.takes_features = not (self.is_tuned or self.run.blocks)
        self.needed_blocks = [self.run.from_block] if self.run.from_block else self.run.blocks
        self.trained_on = self.run.trained_on
        self.tokenizer = self.run.tokenizer
        self.task = self.run.task
        self.classes = self.run.classes
        self.backbone = self.run.backbone
        self.accelerated = self.device.type != "cpu"
        self.reads_tokens = self._head.head.reads_tokens

    @cached_property
    def _model(self) -> torch.nn.Module:
        return restore_features(self.run).to(self.device)

    @property
    def network(self) -> Network:
        """The backbone and the calibrated head as one module."""
        return Network(self._model, self._head).eval()

    def from_pixels(self, pixels: np.ndarray) -> Outputs:
        return self._outputs(*self._features(pixels))

    def from_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> Outputs:
        return self._outputs(
            torch.from_numpy(summary), torch.empty(0) if tokens is None else torch.from_numpy(tokens)
        )

    def can_read(self, cache: Cache) -> bool:
        """Whether the cache has all the features that the run needs."""
        layout = cache.layout
        if not self.takes_features:
            return self.can_start_in(cache)
        return not (
            layout.backbone.conflicts_with(self.backbone) or (layout.summary_only and self.reads_tokens)
        )

    def can_start_in(self, cache: Cache) -> bool:
        layout, needed = cache.layout, set(self.needed_blocks)
        cached = {
            *layout.block_numbers,
            *([] if layout.summary_only and self.reads_tokens else [layout.depth]),
        }
        return bool(needed) and needed <= cached and not layout.backbone.conflicts_with(self.backbone)

    def from_blocks(self, cache: Cache, items: list[Item]) -> Iterator[Outputs]:
        inputs = cached_inputs(cache, self.run.blocks, self.run.from_block)
        with_tokens = self.is_tuned or self.reads_tokens
        split = CachedSplit(cache, items, self.device, Ranks(), with_tokens=with_tokens, inputs=inputs)
        batches = (batch.inputs for batch in split.in_order())
        return (self._outputs(*(self._run_backbone(one) if self.is_tuned else one)) for one in batches)

    def _features(self, pixels: np.ndarray) -> Features:
        return self._run_backbone(torch.from_numpy(pixels).to(self.device))

    def _run_backbone(self, inputs: torch.Tensor | BlockOutput) -> Features:
        with torch.no_grad(), computing_in(self._precision, self.device):
            return self._model(inputs)

    def _outputs(self, summary: torch.Tensor, tokens: torch.Tensor) -> Outputs:
        features = Features(*(values.to(self.device, torch.float32) for values in (summary, tokens)))
        with torch.no_grad(), computing_in("fp32", self.device):
            return Outputs(
                self._head(features).cpu().numpy(),
                self._novelty(features.summary)[:, 0].cpu().numpy() if self._novelty else None,
                features.summary.cpu().numpy().copy(),  # a view would keep all the tokens
            )
