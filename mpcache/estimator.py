"""mpcache as a scikit-learn classifier."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from mpcache import files
from mpcache.backbones.loading import load_backbone, restore_backbone
from mpcache.config.inputs import BackboneConfig
from mpcache.config.jobs import ExtractConfig
from mpcache.config.setting import given_values
from mpcache.data.in_memory import mounted
from mpcache.devices import Hardware, backbone_batch_size, computing_in
from mpcache.errors import MpcacheError
from mpcache.experiments.probe_settings import probe_config
from mpcache.extraction.extractor import extract_features
from mpcache.extraction.remembering import FeatureFolder, RememberingBackbone
from mpcache.files import StrPath
from mpcache.inference.loaded_model import listed_images, pixel_batches
from mpcache.inference.run_classifier import RunClassifier
from mpcache.isolation import isolated
from mpcache.ranks import Ranks
from mpcache.runs.run import Run, require_room_for_run
from mpcache.specs import DEFAULT_BACKBONE, Json
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

FOR_EXTRACTION = (*BackboneConfig.settings(), "val_fraction")


class MomentProbeClassifier(ClassifierMixin, BaseEstimator):
    """A head on a frozen backbone. The parameters are those of `mpcache.extract` and `mpcache.probe`.

    X holds images: paths, files' bytes, PIL images or arrays. y holds a class for each, or a row of 0 and 1.
    Clones share their features, so cross-validation passes each image through the backbone once.
    """

    def __init__(
        self,
        backbone: StrPath = DEFAULT_BACKBONE,
        *,
        weights: StrPath | None = None,
        img_size: int | str | None = None,
        backbone_args: Json | None = None,
        head: str = "mp",
        epochs: int | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        batch_size: int | None = None,
        balance: bool = False,
        val_fraction: float = 0.2,
        refit: bool = True,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        self.backbone = backbone
        self.weights = weights
        self.img_size = img_size
        self.backbone_args = backbone_args
        self.head = head
        self.epochs = epochs
        self.lr = lr
        self.weight_decay = weight_decay
        self.batch_size = batch_size
        self.balance = balance
        self.val_fraction = val_fraction
        self.refit = refit
        self.seed = seed
        self.device = device

    @isolated
    def fit(self, X: Any, y: Any) -> Self:
        images, kind = _images_of(X), type_of_target(y)
        y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
        if kind not in ("binary", "multiclass", "multilabel-indicator"):
            raise MpcacheError(f"y must hold classes, and is {kind}. For regression, use mpcache.probe.")
        if len(images) != len(y):
            raise MpcacheError(f"X has {len(images):,} images, and y has {len(y):,} labels.")
        if kind == "multilabel-indicator":
            task, classes, labels = "multilabel", np.arange(y.shape[1]), y.astype(int)
        else:
            task, (classes, labels) = "classification", np.unique(y.ravel(), return_inverse=True)
        self.run_, self.classes_ = self._train(list(zip(images, labels, strict=True)), task), classes
        self.__dict__.pop("_loaded", None)
        return self

    def predict(self, X: Any) -> np.ndarray:
        probabilities = self.predict_proba(X)
        if self.run_.task.has_one_label:
            return self.classes_[probabilities.argmax(axis=1)]
        return (probabilities > 0.5).astype(int)

    @isolated
    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        run, images = self.run_, _images_of(X)
        if "_loaded" not in vars(self):
            classifier = RunClassifier(run, self.device, "fp32")
            backbone = RememberingBackbone(
                restore_backbone(run.backbone, run.embedded_backbone), self._folder()
            )
            self._loaded = classifier, backbone.to(classifier.device)
        classifier, backbone = self._loaded
        device, done = classifier.device, 0
        probabilities = np.zeros((len(images), len(self.classes_)))  # a label that no image had stays at 0
        for pixels in pixel_batches(images, run.backbone.preprocessing, backbone_batch_size(device)):
            with torch.no_grad(), computing_in("fp32", device):
                features = backbone(torch.from_numpy(pixels).to(device))
            logits = classifier.from_features(*(values.cpu().numpy() for values in features)).values
            probabilities[done : done + len(pixels), list(map(int, run.classes))] = run.task.probabilities(
                logits
            )
            done += len(pixels)
        return probabilities

    def save(self, output: StrPath, *, force: bool = False) -> None:
        """Write the fitted model as a run, which `mpcache export-onnx` can ship."""
        check_is_fitted(self)
        names = [str(self.classes_[int(number)]) for number in self.run_.classes]
        with files.sole_writer(Path(output)):
            require_room_for_run(Path(output), force)
            replace(self.run_, classes=names).save(Path(output))

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        clone._features = self._folder()
        return clone

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_loaded"}

    def _folder(self) -> FeatureFolder:
        if "_features" not in vars(self) or not self._features.path.is_dir():
            self._features: FeatureFolder = FeatureFolder()
        return self._features

    def _train(self, rows: list[tuple[Any, Any]], task: str) -> Run:
        given = given_values(self.get_params())
        of_cache = {name: given.pop(name) for name in FOR_EXTRACTION if name in given}
        with tempfile.TemporaryDirectory(prefix="mpcache-") as folder, mounted(rows) as source:
            cache = Path(folder) / "features.zarr"
            config = probe_config(given | {"source": str(cache)})
            if config.train.tune:
                raise MpcacheError(f"{self.head} changes the backbone. Train it with mpcache.probe.")
            of_cache |= {
                "source": source,
                "task": task,
                "device": self.device,
                "precision": "fp32",
                "strict": True,
            }
            extract_features(
                ExtractConfig.of(of_cache),
                cache,
                load=lambda one: RememberingBackbone(load_backbone(one), self._folder()),
            )
            trainer = Trainer(
                config.train, TrainingData.of_cache(cache), Hardware.of(config.execution, Ranks())
            )
            return trainer.train()[0].run


def _images_of(X: Any) -> list[Any]:
    """In scikit-learn, the first axis always counts the images."""
    if isinstance(X, np.ndarray | torch.Tensor):
        return list(X[:, 0] if X.shape[1:] == (1,) else X)
    return listed_images(X)
