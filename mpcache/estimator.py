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

from mpcache.config.inputs import BackboneConfig
from mpcache.config.jobs import ExtractConfig
from mpcache.config.setting import given_values
from mpcache.data.images.samples import IN_MEMORY, MemoryReader
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError
from mpcache.extraction.extractor import start_extraction
from mpcache.extraction.remembering import FeatureFolder, RememberingBackbone
from mpcache.model.batches import given_dataset, listed_images
from mpcache.model.torch_model import TorchModel
from mpcache.runs.run import RUN, Run
from mpcache.runtime.files import StrPath
from mpcache.runtime.isolation import isolated
from mpcache.runtime.outputs import claim
from mpcache.specs import DEFAULT_BACKBONE, Json
from mpcache.study.probe_settings import probe_config
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer

FOR_EXTRACTION = (*BackboneConfig.settings(), "val_fraction")


class MomentProbeClassifier(ClassifierMixin, BaseEstimator):
    """A head on a frozen backbone. The parameters are those of `mpcache.extract` and `mpcache.probe`.

    X holds images: paths, files' bytes, PIL images or arrays. y holds a class for each, or a row of 0 and 1.
    Clones share their features, so cross-validation computes those of an image only once.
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
        balance: bool | None = None,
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
        images = _list_samples(X)
        kind = type_of_target(y)
        y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
        if kind not in ("binary", "multiclass", "multilabel-indicator"):
            raise MpcacheError(f"y must hold classes, and is {kind}. For regression, use mpcache.probe.")
        if len(images) != len(y):
            raise MpcacheError(f"X has {len(images):,} images, and y has {len(y):,} labels.")
        if kind == "multilabel-indicator":
            task = "multilabel"
            classes = np.arange(y.shape[1])
            labels = y.astype(int)
        else:
            task = "classification"
            classes, labels = np.unique(y.ravel(), return_inverse=True)
        self.run_ = self._train(list(zip(images, labels, strict=True)), task)
        self.classes_ = classes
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
        run = self.run_
        if "_loaded" not in vars(self):
            self._loaded = TorchModel(run, self.device)
            self._loaded.backbone = RememberingBackbone(self._loaded.backbone, self._folder())
        dataset, images = given_dataset(_list_samples(X), self._loaded.metadata)
        probabilities = np.zeros((len(images), len(self.classes_)))  # a label that no image had stays at 0
        columns = list(map(int, run.classes))
        for positions, outputs in self._loaded.outputs(dataset):
            probabilities[np.ix_(positions, columns)] = run.task.probabilities(outputs.values)
        return probabilities

    def save(self, output: StrPath, *, force: bool = False) -> None:
        """Write the fitted model as a run, which `mpcache export-onnx` can ship."""
        check_is_fitted(self)
        names = [str(self.classes_[int(number)]) for number in self.run_.classes]
        with claim(Path(output), RUN, force) as claimed:
            replace(self.run_, classes=names).save(claimed)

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
        of_cache |= {"task": task, "device": self.device, "precision": "fp32", "strict": True}
        source = Source(Path(IN_MEMORY), MemoryReader.of(rows))
        with tempfile.TemporaryDirectory(prefix="mpcache-") as folder:
            cache = Path(folder) / "features.zarr"
            config = probe_config(Source(cache), given)
            if config.train.tune:
                raise MpcacheError(f"{self.head} changes the backbone. Train it with mpcache.probe.")
            with start_extraction(source, ExtractConfig.of(of_cache), cache) as extraction:
                extraction.backbone = RememberingBackbone(extraction.backbone, self._folder())
                extraction.run()
            run = Trainer(config.train, TrainingData.of_cache(cache), extraction.hardware).train()
        run.record.settings["source"] = IN_MEMORY
        return replace(run, splits={})


def _list_samples(X: Any) -> list[Any]:
    """In scikit-learn, the first axis always counts the images."""
    if isinstance(X, np.ndarray | torch.Tensor):
        return list(X[:, 0] if X.shape[1:] == (1,) else X)
    return listed_images(X)
