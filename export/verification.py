"""The self-check: the exported file in ONNX Runtime against float32 PyTorch, on real images."""

import time
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mpcache.data.formats import pillow_settings
from mpcache.data.geometry import augment
from mpcache.errors import MpcacheError
from mpcache.export.graph import ExportedModel
from mpcache.export.metadata import NOVELTY, TEXT
from mpcache.export.runtime import CPU, OnnxModel
from mpcache.progress import log
from mpcache.specs import Json, Preprocessing
from mpcache.text.tokenising import Tokenised

BATCH_SIZES = (1, 3, 8)
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "int8": np.inf}  # an int8 file is judged by its accuracy
NOVELTY_TOLERANCES = {"float32": 0.01, "float16": 0.1, "int8": np.inf}  # in shares of the validation images
REMEDIES = {
    "float32": "Try another --opset or --device, or --head-only.",
    "float16": "Export without --fp16.",
    "int8": "Export without --int8.",
}
TIMED_RUNS, SECONDS_FOR_TIMING = 4, 0.25  # the most for each batch size; a slow model runs only once


def check_images(samples: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Return a full batch for the check: the run's samples or, if it has none, crops of two stock photos."""
    count = max(BATCH_SIZES)
    if len(samples):
        return samples[np.arange(count) % len(samples)]
    from sklearn.datasets import load_sample_images

    log.info("The run holds none of your images, so the check uses scikit-learn's two sample photos.")
    with pillow_settings():
        photos = [Image.fromarray(photo) for photo in load_sample_images().images]
        return np.stack([augment(photos[seed % 2], preprocessing, seed) for seed in range(count)])


def check_texts(samples: np.ndarray, tokenizer: str) -> np.ndarray:
    """Return a full batch for the check: the run's samples or, if it has none, a sentence of ours."""
    count = max(BATCH_SIZES)
    if len(samples):
        return samples[np.argsort(-samples[:, 1].sum(axis=1))]  # the smaller batches are then shorter too
    texts = [("This sentence checks the file. " * repeats,) for repeats in range(count, 0, -1)]
    return Tokenised(tokenizer, texts).batch(np.arange(count))


class Reference(NamedTuple):
    """What PyTorch gives in float32, for inputs that fill the largest batch."""

    inputs: dict[str, Tensor]
    outputs: list[np.ndarray]
    unit: np.ndarray | int  # a regression's values are compared in standard deviations of their targets

    @classmethod
    @torch.inference_mode()
    def of(cls, model: ExportedModel, inputs: dict[str, Tensor]) -> Self:
        outputs = [output.numpy() for output in model(*inputs.values())]
        return cls(inputs, outputs, 1 if model.task.has_classes else model.head.scale.numpy())


def check_export(path: Path, reference: Reference, *, weights: str, device: str) -> Json:
    """Compare the file's outputs with PyTorch's, and time it."""
    exported, (inputs, wanted, unit) = OnnxModel(path, device), reference
    task, names = exported.metadata.task, exported.metadata.output_names
    gaps, agreements, latency = dict.fromkeys(names, np.zeros(1)), [], {}
    for size in BATCH_SIZES:
        batch = {name: np.ascontiguousarray(values[-size:].numpy()) for name, values in inputs.items()}
        if exported.metadata.tokenizer:  # without the padding that PyTorch had, which must change nothing
            length = batch[TEXT[1]].sum(axis=1).max()
            batch = {name: np.ascontiguousarray(values[:, :length]) for name, values in batch.items()}
        try:
            found, latency[str(size)] = _timed(exported, batch)
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise MpcacheError(
                f"The self-check failed at batch {size}, so nothing was written: {error}"
            ) from None
        for name, one, other in zip(names, found, wanted, strict=True):
            gaps[name] = np.maximum(gaps[name], np.abs(one - other[-size:]).max(axis=0))
        agreements += (found[0].argmax(1) == wanted[0][-size:].argmax(1)).tolist()
    answer = task.output_names[-1]
    gap = _checked(answer, gaps[answer] / unit, TOLERANCES, weights, exported.provider)
    novelty_gap = None
    if NOVELTY in gaps:
        novelty_gap = _checked(
            "novelty scores", gaps[NOVELTY], NOVELTY_TOLERANCES, weights, exported.provider
        )
    return {
        "max_difference": gap,
        "max_logit_difference": float(np.max(gaps[names[0]])),
        "max_novelty_difference": novelty_gap,
        "agreement": float(np.mean(agreements)) if task.has_one_label else None,
        "latency_ms": latency,
        "provider": exported.provider,
    }


def _checked(what: str, gaps: np.ndarray, tolerances: dict[str, float], weights: str, provider: str) -> float:
    """Return the largest gap, or raise an error if it is too large."""
    if not (gap := float(gaps.max())) <= tolerances[weights]:  # NaN fails too
        raise MpcacheError(
            f"The self-check failed, so nothing was written: on {provider}, {what} differ from PyTorch's by "
            f"{gap:.2g}, and {tolerances[weights]:g} is allowed. " + REMEDIES[weights]
        )
    return gap


def _timed(model: OnnxModel, batch: dict[str, np.ndarray]) -> tuple[list[np.ndarray], float]:
    """Return the outputs, and the milliseconds of the fastest run."""
    seconds: list[float] = []
    # A GPU's first run of a shape chooses its kernels, and so says nothing about its speed.
    fewest = 1 if model.provider == CPU else TIMED_RUNS
    while len(seconds) < fewest or (len(seconds) < TIMED_RUNS and sum(seconds) < SECONDS_FOR_TIMING):
        started = time.perf_counter()
        outputs = model.run(batch)
        seconds.append(time.perf_counter() - started)
    return outputs, 1000 * min(seconds)
