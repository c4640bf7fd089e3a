from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from mpcache.devices import computing_in, resolve_device, resolve_precision
from mpcache.features import Features
from mpcache.runs.restoring import restore_features, restore_head
from mpcache.runs.run import Run


class RunClassifier:
    def __init__(self, path: Path, device: str, precision: str) -> None:
        self._run = Run.load(path)
        self._device = resolve_device(device)
        self._precision = resolve_precision(precision, self._device)
        self._head = restore_head(self._run).to(self._device)
        self.is_tuned = bool(self._run.tuning)
        self.takes_features = not self.is_tuned
        self.trained_on = self._run.trained_on
        self.task = self._run.task
        self.classes = self._run.classes
        self.backbone = self._run.backbone
        self.accelerated = self._device.type != "cpu"
        self.reads_tokens = self._head.head.reads_tokens

    @cached_property
    def _model(self) -> torch.nn.Module:
        return restore_features(self._run).to(self._device)

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return self._logits(*self._features(pixels))

    def from_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> np.ndarray:
        return self._logits(
            torch.from_numpy(summary), torch.empty(0) if tokens is None else torch.from_numpy(tokens)
        )

    def _features(self, pixels: np.ndarray) -> Features:
        with torch.no_grad(), computing_in(self._precision, self._device):
            return self._model(torch.from_numpy(pixels).to(self._device))

    def _logits(self, summary: torch.Tensor, tokens: torch.Tensor) -> np.ndarray:
        features = Features(*(values.to(self._device, torch.float32) for values in (summary, tokens)))
        with torch.no_grad(), computing_in("fp32", self._device):
            return self._head(features).cpu().numpy()


class RunEmbedder(RunClassifier):
    """Gives summaries in place of logits."""

    def from_pixels(self, pixels: np.ndarray) -> np.ndarray:
        return self._features(pixels).summary.cpu().numpy().copy()  # a view would keep all the tokens
