from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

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


class RunClassifier:
    def __init__(self, path: Path, device: str, precision: str) -> None:
        self._run = Run.load(path)
        self._device = resolve_device(device)
        self._precision = resolve_precision(precision, self._device)
        self._head = restore_head(self._run).to(self._device)
        self._novelty = (novelty := restore_novelty(self._run)) and novelty.to(self._device)
        self.is_tuned = bool(self._run.tuning)
        self.takes_features = not (self.is_tuned or self._run.blocks)
        self.trained_on = self._run.trained_on
        self.task = self._run.task
        self.classes = self._run.classes
        self.backbone = self._run.backbone
        self.accelerated = self._device.type != "cpu"
        self.reads_tokens = self._head.head.reads_tokens

    @cached_property
    def _model(self) -> torch.nn.Module:
        return restore_features(self._run).to(self._device)

    def from_pixels(self, pixels: np.ndarray) -> Outputs:
        return self._outputs(*self._features(pixels))

    def from_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> Outputs:
        return self._outputs(
            torch.from_numpy(summary), torch.empty(0) if tokens is None else torch.from_numpy(tokens)
        )

    def can_start_in(self, cache: Cache) -> bool:
        run, layout = self._run, cache.layout
        cached = {
            *layout.block_numbers,
            *([] if layout.summary_only and self.reads_tokens else [layout.depth]),
        }
        needed = {run.from_block} if run.from_block else set(run.blocks)
        return bool(needed) and needed <= cached and not layout.backbone.conflicts_with(run.backbone)

    def from_blocks(self, cache: Cache, items: list[Item]) -> Iterator[Outputs]:
        inputs = cached_inputs(cache, self._run.blocks, self._run.from_block)
        with_tokens = self.is_tuned or self.reads_tokens
        split = CachedSplit(cache, items, self._device, Ranks(), with_tokens=with_tokens, inputs=inputs)
        batches = (batch.inputs for batch in split.in_order())
        return (self._outputs(*(self._run_backbone(one) if self.is_tuned else one)) for one in batches)

    def _features(self, pixels: np.ndarray) -> Features:
        return self._run_backbone(torch.from_numpy(pixels).to(self._device))

    def _run_backbone(self, inputs: torch.Tensor | BlockOutput) -> Features:
        with torch.no_grad(), computing_in(self._precision, self._device):
            return self._model(inputs)

    def _outputs(self, summary: torch.Tensor, tokens: torch.Tensor) -> Outputs:
        features = Features(*(values.to(self._device, torch.float32) for values in (summary, tokens)))
        with torch.no_grad(), computing_in("fp32", self._device):
            return Outputs(
                self._head(features).cpu().numpy(),
                self._novelty(features.summary)[:, 0].cpu().numpy() if self._novelty else None,
                features.summary.cpu().numpy().copy(),  # a view would keep all the tokens
            )
