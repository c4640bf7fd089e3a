"""A Model that runs a run in PyTorch."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from mpcache.cache.reader import Cache
from mpcache.data.dataset import Item
from mpcache.export.metadata import Metadata
from mpcache.features import BlockOutput, Features
from mpcache.model.batches import given_dataset
from mpcache.model.model import Model
from mpcache.model.predictions import Outputs
from mpcache.runs.restoring import restore_features, restore_frozen_backbone, restore_head, restore_novelty
from mpcache.runs.run import Run
from mpcache.runtime.devices import computing_in, resolve_device, resolve_precision
from mpcache.runtime.isolation import default_settings, isolated
from mpcache.runtime.ranks import Ranks
from mpcache.training.cached_split import CachedSplit, cached_inputs
from mpcache.training.network import Network

if TYPE_CHECKING:  # scoring a cache does without timm
    from mpcache.backbones.backbone import Backbone


class TorchModel(Model):
    def __init__(self, run: Run, device: str, precision: str = "fp32") -> None:
        self.device = resolve_device(device)
        self._precision = resolve_precision(precision, self.device)
        self._head = restore_head(run).to(self.device)
        self._novelty = restore_novelty(run).to(self.device) if run.novelty else None
        metadata = Metadata.of_run(run, self._head.head.reads_tokens, has_novelty=bool(run.novelty))
        super().__init__(run, metadata, self.device.type != "cpu", not (run.tuning or run.blocks))

    @cached_property
    def backbone(self) -> "Backbone":
        """The pretrained backbone, until a tuning changes it in `encoder`."""
        return restore_frozen_backbone(self.run)

    @cached_property
    def encoder(self) -> nn.Module:
        """Gives the Features that the head reads."""
        return restore_features(self.run, self.backbone).to(self.device)

    @property
    def network(self) -> Network:
        return Network(self.encoder, self._head).eval()

    @cached_property
    @isolated
    def module(self) -> nn.Module:
        return TorchModel(self.run, "cpu").network

    def embed(self, images: Any) -> np.ndarray:
        dataset, _ = given_dataset(images, self.metadata)
        with default_settings():
            summaries = [outputs.summary for _, outputs in self.outputs(dataset)]
        return np.concatenate([np.empty((0, self.run.shape.summary_width), np.float32), *summaries])

    def forward(self, inputs: np.ndarray) -> Outputs:
        return self._run_head(*self._encode(torch.from_numpy(inputs).to(self.device)))

    def forward_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> Outputs:
        token_values = torch.empty(0) if tokens is None else torch.from_numpy(tokens)
        return self._run_head(torch.from_numpy(summary), token_values)

    def _cached_outputs(self, cache: Cache, items: list[Item]) -> Iterator[Outputs]:
        if self.takes_features:
            yield from super()._cached_outputs(cache, items)
            return
        inputs = cached_inputs(cache, self.run.blocks, self.run.from_block, self.run.shape.tokens)
        with_tokens = bool(self.run.tuning) or self.metadata.reads_tokens
        split = CachedSplit(cache, items, self.device, Ranks(), with_tokens=with_tokens, inputs=inputs)
        for batch in split.in_order():
            features = self._encode(batch.inputs) if self.run.tuning else batch.inputs
            if self._head.projection and cache.layout.is_compact:
                features = features._replace(tokens=self._head.projection.undo(features.tokens))
            yield self._run_head(*features)

    def _encode(self, inputs: Tensor | BlockOutput) -> Features:
        with torch.no_grad(), computing_in(self._precision, self.device):
            return self.encoder(inputs)

    def _run_head(self, summary: Tensor, tokens: Tensor) -> Outputs:
        features = Features(summary.to(self.device, torch.float32), tokens.to(self.device, torch.float32))
        with torch.no_grad(), computing_in("fp32", self.device):
            return Outputs(
                self._head(features).cpu().numpy(),
                self._novelty(features.summary)[:, 0].cpu().numpy() if self._novelty else None,
                features.summary.cpu().numpy().copy(),  # a view would keep all the tokens
            )
