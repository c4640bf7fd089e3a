"""The check of an int8 file: its accuracy against that of its float32 run, on the same validation images."""

import random
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset, Item, Skipped, short_hashes
from mpcache.data.formats import UnreadableImageError
from mpcache.data.loader import Loader, Request
from mpcache.data.samples import content_hash
from mpcache.data.skipped import refuse_skipped
from mpcache.errors import MpcacheError
from mpcache.figures import TITLES, figure_text
from mpcache.files import is_cache_path
from mpcache.inference.classifiers import Classifier
from mpcache.inference.onnx_classifier import OnnxClassifier
from mpcache.inference.outputs import outputs_for
from mpcache.inference.run_classifier import RunClassifier
from mpcache.inference.scoring import labelled_for, targets_for
from mpcache.progress import log, warn
from mpcache.runs.run import Run, recorded_source
from mpcache.specs import Json

MOST_IMAGES = 2_000
CALIBRATION_IMAGES = 32
ALLOWED_LOSS = 0.01
GIVE_IMAGES = (
    "Give labelled images that the run was not trained on, with --validation FOLDER, TABLE or CACHE."
)


class AccuracyCheck:
    """Finds the images when it is built, so that their absence is known before the export starts."""

    def __init__(self, run: Path, given: Path | None, device: str) -> None:
        self._run, self._device = RunClassifier(Run.load(run), device, "fp32"), device
        if self._run.tokenizer:
            raise MpcacheError("--int8 is for models of images. For a smaller model of text, use --fp16.")
        settings = self._run.run.training["settings"]
        if not (source := given or recorded_source(run, self._run.run)):
            raise MpcacheError(
                f"--int8 is checked on the validation images of {settings['source']}, which is gone. "
                + GIVE_IMAGES
            )
        self._source = source
        config = SourceConfig.build({} if given or is_cache_path(source) else settings)
        _, self._dataset = labelled_for(self._run, source, config)
        self._items = _validation_images(self._dataset, self._run.trained_on, with_test=bool(given))
        if not self._items:
            raise MpcacheError(
                f"--int8 is checked on validation images, and {source} has none that can be read in "
                f"{self._dataset.root}. {GIVE_IMAGES}"
            )
        self._targets, warnings = targets_for(self._run, self._dataset, self._items, config, source)
        warn(warnings)

    def calibration_images(self) -> np.ndarray:
        """Load a few training images or, if the source has none, some of the others."""
        training = self._dataset.split("train")
        for items in (random.Random(0).sample(training, len(training)), self._items):
            requests = [Request(item.path) for item in items[:CALIBRATION_IMAGES]]
            loader = Loader(self._dataset.reader, self._run.backbone.preprocessing, rule_is_fixed=True)
            if len(pixels := loader.load(requests).pixels):
                return pixels
        raise MpcacheError(f"The images of {self._source} cannot be decoded. {GIVE_IMAGES}")

    def __call__(self, exported: Path) -> Json:
        """Return both accuracies, or raise an error if the file has lost too much."""
        log.info("Scoring the run and the file on %s images of %s.", f"{len(self._items):,}", self._source)
        task = self._run.task
        metric = task.headline if task.has_classes else "r2"  # unlike an error, it has no unit
        scored, of_run = self._outputs(self._run)
        _, of_file = self._outputs(OnnxClassifier(exported, self._device, "fp32"))
        targets = self._targets[scored]
        before, after = (
            task.metrics(task.outcomes(one, targets), targets)[metric] for one in (of_run, of_file)
        )
        # On a small split, a single borderline image would otherwise decide.
        allowed = max(ALLOWED_LOSS, task.has_one_label / len(scored))
        if round(before - after - allowed, 9) > 0:
            raise MpcacheError(
                f"The accuracy check failed, so nothing was written: on {len(scored):,} images of "
                f"{self._source}, int8 lowers {TITLES[metric]} from {figure_text(metric, before)} to "
                f"{figure_text(metric, after)}, and {figure_text(metric, allowed)} may be lost. "
                "Export without --int8."
            )
        if len(scored) < 1 / ALLOWED_LOSS:
            log.warning("%d images cannot show a small loss. Give more with --validation.", len(scored))
        return {
            "source": str(self._source),
            "images": len(scored),
            "metric": metric,
            "float32": before,
            "int8": after,
            "agreement": float(np.mean(of_run.argmax(1) == of_file.argmax(1)))
            if task.has_one_label
            else None,
        }

    def _outputs(self, classifier: Classifier) -> tuple[list[int], np.ndarray]:
        """Return the positions of the images that could be decoded, and their outputs."""
        skipped: list[Skipped] = []
        batches = list(outputs_for(classifier, None, self._dataset, self._items, skipped))
        refuse_skipped(self._dataset.root, skipped, strict=False, any_left=bool(batches))
        positions, outputs = zip(*batches, strict=True)
        return list(chain(*positions)), np.concatenate([batch.values for batch in outputs])


def _validation_images(dataset: Dataset, trained_on: np.ndarray, with_test: bool) -> list[Item]:
    """Sample the validation split. If none is named, it is the images that the run was not trained on."""
    named, seen = dataset.split("val"), set(trained_on.tolist())
    items = named or [item for item in dataset.items if with_test or item.split != "test"]
    random.Random(0).shuffle(items)

    def is_usable(item: Item) -> bool:
        try:
            with dataset.reader.reading(item.path):
                content = content_hash(dataset.reader.read(item.path))
        except UnreadableImageError:
            return False
        return bool(named) or short_hashes([content])[0] not in seen

    return list(islice(filter(is_usable, items), MOST_IMAGES))
