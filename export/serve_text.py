"""Runs a model that mpcache exported: python serve.py model.onnx cuda "A text."

It needs tokenizers, and onnxruntime-gpu or onnxruntime. The device may also be cpu.
"""

import json
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, on import

import onnxruntime
from tokenizers import Tokenizer

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


class TextClassifier:
    def __init__(self, model: str, device: str = "cpu") -> None:
        if device != "cpu":
            onnxruntime.preload_dlls()  # finds CUDA libraries that pip installed
        self.session = onnxruntime.InferenceSession(model, providers=[PROVIDERS[device]])
        if self.session.get_providers()[0] != PROVIDERS[device]:  # it falls back without an error
            raise RuntimeError(f"{PROVIDERS[device]} did not start.")
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.classes = json.loads(metadata["classes"])
        self.tokenizer = Tokenizer.from_str(metadata["tokenizer"])
        self.output = "values" if json.loads(metadata["task"]) == "regression" else "probabilities"

    def __call__(self, texts: list[str] | list[tuple[str, str]]) -> list[dict[str, float]]:
        """Each text is a string or, for a model of pairs, a tuple of two. mpcache trims their ends."""
        encodings = self.tokenizer.encode_batch(texts)
        ids = [encoding.ids for encoding in encodings]
        mask = [encoding.attention_mask for encoding in encodings]
        [answers] = self.session.run([self.output], {"input_ids": ids, "attention_mask": mask})
        return [dict(zip(self.classes, row.tolist(), strict=True)) for row in answers]


if __name__ == "__main__":
    model, device, *texts = sys.argv[1:]
    print(json.dumps(TextClassifier(model, device)(texts)))
