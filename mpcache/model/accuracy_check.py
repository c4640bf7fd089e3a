"""The check of an int8 file: its accuracy against that of its float32 run, on the same validation images."""

import math
import random
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.special import logit

from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset, Item, short_hashes
from mpcache.data.formats import UnreadableImageError
from mpcache.data.images.loader import Loader, Request
from mpcache.data.images.samples import content_hash
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError
from mpcache.metrics.scores import Scored
from mpcache.model.opening import OnnxModel, open_labelled
from mpcache.model.torch_model import TorchModel
from mpcache.runs.run import Run
from mpcache.runtime.display import TITLES, metric_text
from mpcache.runtime.progress import log, silenced
from mpcache.specs import Json

MOST_IMAGES = 2_000
CALIBRATION_IMAGES = 32
ALLOWED_LOSS = 0.01
SURE = 1e-6  # float32 cannot tell confidences apart that are nearer to 1
GIVE_IMAGES = (
    "Give labelled images that the run was not trained on, with --validation FOLDER, TABLE or CACHE."
)


class AccuracyCheck:
    """Finds the images when it is built, so that their absence is known before the export starts."""

    def __init__(self, run: Run, source: Source, config: SourceConfig, with_test: bool, device: str) -> None:
        self._model = TorchModel(run, device)
        self._source = source
        self._config = config
        self._device = device
        dataset, _ = open_labelled(source, config, self._model)
        self._training = dataset.split("train")
        items = _validation_images(dataset, run.trained_on, with_test)
        self._dataset = replace(dataset, items=items, skipped=[])
        self._is_trained_on = (
            bool(run.record.settings.get("refit") and dataset.split("val")) and not with_test
        )
        if not items:
            raise MpcacheError(
                f"--int8 is checked on validation images, and {source} has none that can be read in "
                f"{dataset.root}. {GIVE_IMAGES}"
            )
        self._of_run = self._model.score(self._dataset, None, config, strict=False).splits["val"]

    def calibration_images(self) -> np.ndarray:
        """Load a few training images or, if the source has none, some of the others."""
        loader = Loader(self._dataset.reader, self._model.run.backbone.preprocessing, window_is_fixed=True)
        for items in (random.Random(0).sample(self._training, len(self._training)), self._dataset.items):
            pixels = loader.load([Request(item.path) for item in items[:CALIBRATION_IMAGES]]).pixels
            if len(pixels):
                return pixels
        raise MpcacheError(f"The images of {self._source} cannot be decoded. {GIVE_IMAGES}")

    def __call__(self, exported: Path) -> Json:
        """Return both accuracies, or raise an error if the file has lost too much."""
        of_run = self._of_run
        task = of_run.task
        count = len(of_run.targets)
        log.info("Scoring the file on %s images of %s.", f"{count:,}", self._source)
        with silenced():  # the run's scoring has given the same warnings
            scores = OnnxModel(exported, self._device).score(self._dataset, None, self._config, strict=False)
        of_file = scores.splits["val"]
        metric = task.headline if task.has_classes else "r2"  # unlike an error, it has no unit
        before = of_run.metrics[metric]
        after = of_file.metrics[metric]
        # On a small split, a single borderline image would otherwise decide.
        allowed = max(ALLOWED_LOSS, task.has_one_label / count)
        if round(before - after - allowed, 9) > 0:
            raise MpcacheError(
                f"The accuracy check failed, so nothing was written: on {count:,} images of "
                f"{self._source}, int8 lowers {TITLES[metric]} from {metric_text(metric, before)} to "
                f"{metric_text(metric, after)}, and {metric_text(metric, allowed)} may be lost. "
                "Export without --int8."
            )
        run = self._model.run
        if task.has_one_label and self._is_trained_on and "val" in run.record.metrics:
            expected = _expected_loss(of_run, of_file, 1 - run.record.metrics["val"]["top1"])
            if expected > ALLOWED_LOSS:
                raise MpcacheError(
                    "The accuracy check failed, so nothing was written: int8 moves the logits enough to lose "
                    f"about {expected:.1%} of top-1 on new images. Export without --int8. {GIVE_IMAGES}"
                )
        if self._is_trained_on:
            log.warning("The run was refitted on these images, so both figures are too high. %s", GIVE_IMAGES)
        elif count < 1 / ALLOWED_LOSS:
            log.warning("%d images cannot show a small loss. Give more with --validation.", count)
        agreement = None
        if task.has_one_label:
            agreement = float(np.mean(of_run.outcomes["predicted"] == of_file.outcomes["predicted"]))
        return {
            "source": str(self._source),
            "images": count,
            "metric": metric,
            "float32": before,
            "int8": after,
            "agreement": agreement,
        }


def _expected_loss(of_run: Scored, of_file: Scored, held_out_error: float) -> float:
    """The loss on new images, from ones that a refit has learned too well for any answer to change.

    If a calibrated model has d images for each unit of margin near zero, its error is d ln 2, and noise of
    variance v in the margins costs it d v / 8.
    """
    before, after = (
        logit(scored.outcomes["confidence"].clip(SURE, 1 - SURE)) for scored in (of_run, of_file)
    )
    return held_out_error * float(np.mean((after - before) ** 2)) / (8 * math.log(2))


def _validation_images(dataset: Dataset, trained_on: np.ndarray, with_test: bool) -> list[Item]:
    """Sample the validation split. If none is named, it is the images that the run was not trained on."""
    named = dataset.split("val")
    seen = set(trained_on.tolist())
    items = named or [item for item in dataset.items if with_test or item.split != "test"]
    random.Random(0).shuffle(items)

    def is_usable(item: Item) -> bool:
        try:
            with dataset.reader.reading(item.path):
                content = content_hash(dataset.reader.read(item.path))
        except UnreadableImageError:
            return False
        return bool(named) or short_hashes([content])[0] not in seen

    return [item._replace(split="val") for item in islice(filter(is_usable, items), MOST_IMAGES)]
