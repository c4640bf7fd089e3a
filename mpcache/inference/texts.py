"""Running a model of text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpcache.config.inputs import SourceConfig
from mpcache.errors import MpcacheError
from mpcache.inference.classifiers import Classifier, Outputs, batch_size_of
from mpcache.progress import warn
from mpcache.specs import TextSpec
from mpcache.text.dataset import Text, TextDataset, valid_text
from mpcache.text.sources import is_text, read_texts
from mpcache.text.tokenising import Tokenised, truncation_warnings

TEXTS_FOR_AN_IMAGE = 4  # in a batch
BATCHES_SORTED_TOGETHER = 16


def texts_for(
    classifier: Classifier, source: Path, config: SourceConfig | None, column: str | None
) -> TextDataset:
    """Read the texts, in the columns that the model was trained on unless the user names others."""
    assert isinstance(classifier.backbone, TextSpec)
    return read_texts(source, config, column, classifier.backbone.preprocessing.columns)


def require_no_text(source: Path, text_column: str | None, config: SourceConfig | None = None) -> None:
    of_images = {"path_column": config.path_column, "root": config.root} if config else {}
    if is_text({"source": source, "text_column": text_column} | of_images):
        raise MpcacheError(f"The model takes images, and {source} is given as text.")


def listed_texts(given: Any, parts: int) -> list[Text]:
    """Take one text or several. For a model of pairs, each is two strings."""
    if hasattr(given, "shape"):  # an array or a DataFrame, whose rows are meant
        given = np.asarray(given).tolist()
    listed = [given] if isinstance(given, str) else list(given)
    if parts == 2 and isinstance(given, tuple) and all(isinstance(one, str) for one in listed):
        listed = [listed]
    texts = [tuple(one) if isinstance(one, tuple | list) else (one,) for one in listed]
    if not all(len(text) == parts and all(isinstance(part, str) for part in text) for text in texts):
        raise MpcacheError(f"The model takes a list of {'strings' if parts == 1 else 'pairs of strings'}.")
    return [tuple(map(valid_text, text)) for text in texts]


def classify_texts(classifier: Classifier, texts: Sequence[Text]) -> Iterator[Outputs]:
    """Yield the outputs in the order of the texts. Within each yield, similar lengths share a batch."""
    assert classifier.tokenizer
    tokenised, size = Tokenised(classifier.tokenizer, texts), TEXTS_FOR_AN_IMAGE * batch_size_of(classifier)
    warn(truncation_warnings(tokenised.truncated, len(texts), tokenised.max_length))
    for start in range(0, len(texts), window := size * BATCHES_SORTED_TOGETHER):
        order = np.argsort(tokenised.lengths[start : start + window], stable=True)
        batches = np.split(start + order, range(size, len(order), size))
        parts = zip(*(classifier.from_pixels(tokenised.batch(rows)) for rows in batches), strict=True)
        values, novelty, summary = (
            None if part[0] is None else np.concatenate(part)[order.argsort()] for part in parts
        )
        assert values is not None
        yield Outputs(values, novelty, summary)
