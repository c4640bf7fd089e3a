"""A Model that runs an exported file, without PyTorch."""

from pathlib import Path

import numpy as np

from mpcache.errors import MpcacheError
from mpcache.export.metadata import FEATURES, IMAGES, TEXT
from mpcache.export.runtime import CPU, Session
from mpcache.model.model import Model
from mpcache.model.prediction import Outputs


class OnnxModel(Model):
    def __init__(self, path: Path, device: str) -> None:
        self._path = path
        self._session = Session(path, device)
        is_accelerated = self._session.provider != CPU
        super().__init__(
            self._session.metadata, is_accelerated, takes_features=FEATURES[0] in self._session.inputs
        )

    def forward(self, inputs: np.ndarray) -> Outputs:
        if self.takes_features:
            raise MpcacheError(
                f"{self._path} was exported with --head-only and takes features, not images. "
                "Use its run, or export that without --head-only."
            )
        if self.metadata.tokenizer:
            return self._run({name: np.ascontiguousarray(inputs[:, row]) for row, name in enumerate(TEXT)})
        return self._run({IMAGES: inputs})

    def forward_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> Outputs:
        if tokens is None:  # the input exists for every head, though this one ignores it
            tokens = np.zeros([len(summary), *map(int, self._session.inputs["tokens"][1:])], np.float32)
        return self._run({"summary": summary, "tokens": tokens.astype(np.float32, copy=False)})

    def _run(self, inputs: dict[str, np.ndarray]) -> Outputs:
        found = self._session.run(inputs)
        return Outputs(found[0], found[-1][:, 0] if self.metadata.has_novelty else None)
