from pathlib import Path

import numpy as np

from mpcache.errors import MpcacheError
from mpcache.export.metadata import FEATURES, IMAGES, TEXT
from mpcache.export.runtime import CPU, OnnxModel
from mpcache.inference.classifiers import Outputs


class OnnxClassifier:
    def __init__(self, path: Path, device: str, precision: str) -> None:
        if precision != "fp32":
            raise MpcacheError(f"--precision is for runs; that of {path} was fixed when it was exported.")
        self._path, self._model = path, OnnxModel(path, device)
        self.trained_on = np.empty(0, np.uint64)  # the file does not say
        self.tokenizer = self._model.metadata.tokenizer
        self.task = self._model.metadata.task
        self.classes = self._model.metadata.classes
        self.backbone = self._model.metadata.backbone
        self.accelerated = self._model.provider != CPU
        self.takes_features = FEATURES[0] in self._model.inputs
        self.reads_tokens = self._model.metadata.reads_tokens

    def from_pixels(self, pixels: np.ndarray) -> Outputs:
        if self.takes_features:
            raise MpcacheError(
                f"{self._path} was exported with --head-only and takes features, not images. "
                "Use its run, or export that without --head-only."
            )
        if self.tokenizer:
            return self._outputs(
                {name: np.ascontiguousarray(pixels[:, row]) for row, name in enumerate(TEXT)}
            )
        return self._outputs({IMAGES: pixels})

    def from_features(self, summary: np.ndarray, tokens: np.ndarray | None) -> Outputs:
        if tokens is None:  # the input exists for every head, though this one ignores it
            tokens = np.zeros([len(summary), *map(int, self._model.inputs["tokens"][1:])], np.float32)
        return self._outputs({"summary": summary, "tokens": tokens.astype(np.float32, copy=False)})

    def _outputs(self, inputs: dict[str, np.ndarray]) -> Outputs:
        found = self._model.run(inputs)
        return Outputs(found[0], found[-1][:, 0] if self._model.metadata.has_novelty else None)
