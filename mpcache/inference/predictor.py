"""Predictions for image files or for a cache, one batch at a time."""

import os
from collections.abc import Generator, Iterable
from pathlib import Path

from mpcache.cache.reader import Cache
from mpcache.data.containers import exists, is_folder
from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.listing import find_images
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.data.unsupported import refuse_unsupported
from mpcache.errors import MpcacheError, require_at_least
from mpcache.evaluation.abstention import require_usable_threshold
from mpcache.files import StrPath, is_cache_path
from mpcache.inference.classifiers import Classifier
from mpcache.inference.opening import open_classifier
from mpcache.inference.outputs import decoding_warnings, outputs_for, require_features
from mpcache.inference.prediction import Prediction, predictions_of
from mpcache.inference.texts import require_no_text, texts_for
from mpcache.progress import warn
from mpcache.text.dataset import TextDataset


class Predictor:
    def __init__(
        self,
        model: Path,
        images: Iterable[StrPath],
        top_k: int | None,
        min_confidence: float | None,
        device: str,
        precision: str,
        strict: bool,
        text_column: str | None,
    ) -> None:
        require_at_least(1, top_k=top_k)
        sources = _existing_paths(images)
        self.classifier = open_classifier(model, device, precision)
        self._cache, self.dataset = _open(sources, self.classifier, text_column)
        require_usable_threshold(min_confidence, self.classifier.task)
        if self._cache:
            require_features(self.classifier, self._cache)
            warn(decoding_warnings(self.classifier, self._cache))
        self.top_k, self.min_confidence, self.strict = top_k, min_confidence, strict
        self.skipped: list[Skipped] = list(self.dataset.skipped)
        self.finished = 0

    def batches(self) -> Generator[list[Prediction], None, None]:
        items, root = self.dataset.items, self.dataset.root
        for positions, outputs in outputs_for(
            self.classifier, self._cache, self.dataset, items, self.skipped
        ):
            refuse_skipped(root, self.skipped, strict=self.strict, any_left=True)
            paths = [items[position].path for position in positions]
            predictions = predictions_of(self.classifier, paths, outputs, self.min_confidence)
            if isinstance(self.dataset, TextDataset):
                predictions = [one._replace(text=self.dataset.texts[str(one.path)]) for one in predictions]
            yield predictions
            self.finished += len(positions)
        refuse_skipped(root, self.skipped, strict=self.strict, any_left=self.finished > 0)
        report_skipped(self.skipped)


def _existing_paths(given: Iterable[StrPath]) -> list[Path]:
    paths = []
    for one in given:
        if hasattr(given, "columns") or not isinstance(one, str | os.PathLike):
            raise MpcacheError("predict takes paths. For data in memory, use mpcache.load(model).predict.")
        if not exists(path := Path(one)):
            raise MpcacheError(f"{path} does not exist.")
        paths.append(path)
    return paths


def _open(given: list[Path], classifier: Classifier, text_column: str | None) -> tuple[Cache | None, Dataset]:
    if classifier.tokenizer:
        if len(given) != 1:
            raise MpcacheError("A model of text takes one table, or one folder of tables.")
        return None, texts_for(classifier, given[0], None, text_column)
    for source in given[:1]:
        require_no_text(source, text_column)
    if not any(map(is_cache_path, given)):
        return None, Dataset(Path(), [Item(path, "", "") for path in _image_paths(given)])
    if len(given) > 1:
        raise MpcacheError("predict takes one cache, with no other caches or images beside it.")
    cache = Cache(given[0])
    return cache, cache.catalog.dataset


def _image_paths(given: list[Path]) -> list[str]:
    paths = []
    for path in given:
        refuse_unsupported(path)
        found = [str(path / inside) for inside in find_images(path)] if is_folder(path) else [str(path)]
        if not found:
            raise MpcacheError(f"{path} holds no images.")
        paths += found
    return paths
