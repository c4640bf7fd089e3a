"""The self-check: the exported file in ONNX Runtime against float32 PyTorch, on real images."""

import time
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mpcache.data.dataset import Dataset, Item, Text, TextDataset
from mpcache.data.images.loader import Loader, Request
from mpcache.data.tokenising import Tokenised
from mpcache.errors import MpcacheError
from mpcache.export.graph import ExportedModel
from mpcache.export.metadata import FEATURES, IMAGES, NOVELTY, TEXT
from mpcache.export.runtime import CPU, Session
from mpcache.runs.run import Run
from mpcache.runtime.progress import log
from mpcache.specs import Json, Preprocessing

BATCH_SIZES = (1, 3, 8)
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "int8": np.inf}  # an int8 file is judged by its accuracy
NOVELTY_TOLERANCES = {
    "float32": 0.01,
    "float16": 0.1,
    "int8": np.inf,
}  # in fractions of the validation images
LOGIT_TOLERANCES = {"float32": 2e-3, "float16": 0.1, "int8": np.inf}  # as fractions of the largest logit
REMEDIES = {
    "float32": "Try another --opset or --device, or --head-only.",
    "float16": "Export without --fp16.",
    "int8": "Export without --int8.",
}
TIMED_RUNS = 4
SECONDS_FOR_TIMING = 0.25  # the most for each batch size; a slow model runs only once


def inputs_for(run: Run, dataset: Dataset | None, backbone: nn.Module, head_only: bool) -> dict[str, Tensor]:
    """Return the file's inputs for the largest batch of the check."""
    if run.tokenizer:
        names = TEXT
        values = torch.from_numpy(_sample_texts(dataset, run.tokenizer)).unbind(dim=1)
    else:
        images = torch.from_numpy(_sample_images(dataset, run.backbone.preprocessing))
        if not head_only:
            return {IMAGES: images}
        names = FEATURES
        values = backbone(images)
    return {name: value.contiguous() for name, value in zip(names, values, strict=True)}


def _sample_images(dataset: Dataset | None, preprocessing: Preprocessing) -> np.ndarray:
    """Return a full batch for the check: images of the dataset or, if none can be read, made-up ones."""
    count = max(BATCH_SIZES)
    if dataset:
        requests = [Request(item.path, item.content) for item in _spread(dataset.items, count)]
        pixels = Loader(dataset.reader, preprocessing, window_is_fixed=True).load(requests).pixels
        if len(pixels):
            return pixels[np.arange(count) % len(pixels)]
    log.info("The images that the run was trained on are not at hand, so the check uses made-up ones.")
    return np.stack([_made_up_image(seed, preprocessing) for seed in range(count)])


def _made_up_image(seed: int, preprocessing: Preprocessing) -> np.ndarray:
    """Patches of colour at several scales. No exchange of channels or axes leaves it as it is."""
    random = np.random.default_rng(seed)
    height, width, _ = preprocessing.shape
    layers = []
    for side in (1, 2 + seed, 4 * (2 + seed)):
        patches = Image.fromarray(random.integers(256, size=(side, 2 * side, 3), dtype=np.uint8))
        layers.append(np.asarray(patches.resize((width, height), Image.Resampling.BILINEAR)))
    return (1.5 * (np.mean(layers, axis=0) - 128) + 128).clip(0, 255).astype(np.uint8)


def _sample_texts(dataset: Dataset | None, tokenizer: str) -> np.ndarray:
    """Return a full batch for the check, longest first, so that the smaller batches are shorter too."""
    count = max(BATCH_SIZES)
    texts: list[Text] = [("This sentence checks the file. " * repeats,) for repeats in range(1, count + 1)]
    if isinstance(dataset, TextDataset):
        texts = [dataset.texts[item.path] for item in _spread(dataset.items, count)] + texts
    tokenised = Tokenised(tokenizer, texts[:count])
    return tokenised.batch(np.argsort(-tokenised.lengths))


def _spread(items: list[Item], count: int) -> list[Item]:
    return items[:: max(1, len(items) // count)][:count]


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
    exported = Session(path, device)
    inputs, wanted, unit = reference
    task = exported.metadata.task
    names = exported.metadata.output_names
    gaps = dict.fromkeys(names, np.zeros(1))
    agreements = []
    latency = {}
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
        for name, output, expected in zip(names, found, wanted, strict=True):
            gaps[name] = np.maximum(gaps[name], np.abs(output - expected[-size:]).max(axis=0))
        agreements += (found[0].argmax(1) == wanted[0][-size:].argmax(1)).tolist()

    def checked(what: str, differences: np.ndarray, tolerances: dict[str, float]) -> float:
        """Return the largest difference, or raise an error if it is too large."""
        gap = float(differences.max())
        if not gap <= tolerances[weights]:  # NaN fails too
            raise MpcacheError(
                f"The self-check failed, so nothing was written: on {exported.provider}, {what} differ from "
                f"PyTorch's by {gap:.2g}, and {tolerances[weights]:g} is allowed. {REMEDIES[weights]}"
            )
        return gap

    answer = task.output_names[-1]
    gap = checked(answer, gaps[answer] / unit, TOLERANCES)
    if task.has_classes and exported.metadata.head != "knn":  # one changed neighbour makes its logits jump
        # Probabilities that are all near 0 or 1 would hide a wrong mean or order of channels.
        size_of_logits = max(1.0, float(np.abs(wanted[0]).max()))
        checked("relative logits", gaps[names[0]] / size_of_logits, LOGIT_TOLERANCES)
    novelty_gap = checked("novelty scores", gaps[NOVELTY], NOVELTY_TOLERANCES) if NOVELTY in gaps else None
    return {
        "max_difference": gap,
        "max_logit_difference": float(np.max(gaps[names[0]])),
        "max_novelty_difference": novelty_gap,
        "agreement": float(np.mean(agreements)) if task.has_one_label else None,
        "latency_ms": latency,
        "provider": exported.provider,
    }


def _timed(model: Session, batch: dict[str, np.ndarray]) -> tuple[list[np.ndarray], float]:
    """Return the outputs, and the milliseconds of the fastest run."""
    seconds: list[float] = []
    # A GPU's first run of a shape chooses its kernels, and so says nothing about its speed.
    fewest = 1 if model.provider == CPU else TIMED_RUNS
    while len(seconds) < fewest or (len(seconds) < TIMED_RUNS and sum(seconds) < SECONDS_FOR_TIMING):
        started = time.perf_counter()
        outputs = model.run(batch)
        seconds.append(time.perf_counter() - started)
    return outputs, 1000 * min(seconds)
