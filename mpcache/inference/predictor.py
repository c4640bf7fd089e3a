"""Predictions for image files or for a cache, one batch at a time."""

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
from mpcache.inference.opening import open_classifier
from mpcache.inference.outputs import decoding_warnings, outputs_for, require_features
from mpcache.inference.prediction import Prediction, predictions_of
from mpcache.progress import warn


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
    ) -> None:
        require_at_least(1, top_k=top_k)
        self._cache, self.dataset = _open(list(map(Path, images)))
        self.classifier = open_classifier(model, device, precision)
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
            yield predictions_of(self.classifier, paths, outputs, self.min_confidence)
            self.finished += len(positions)
        refuse_skipped(root, self.skipped, strict=self.strict, any_left=self.finished > 0)
        report_skipped(self.skipped)


def _open(given: list[Path]) -> tuple[Cache | None, Dataset]:
    if not any(map(is_cache_path, given)):
        return None, Dataset(Path(), [Item(path, "", "") for path in _image_paths(given)])
    if len(given) > 1:
        raise MpcacheError("predict takes one cache, with no other caches or images beside it.")
    cache = Cache(given[0])
    return cache, cache.catalog.dataset


def _image_paths(given: list[Path]) -> list[str]:
    paths = []
    for path in given:
        if not exists(path):
            raise MpcacheError(f"{path} does not exist.")
        refuse_unsupported(path)
        found = [str(path / inside) for inside in find_images(path)] if is_folder(path) else [str(path)]
        if not found:
            raise MpcacheError(f"{path} holds no images.")
        paths += found
    return paths
