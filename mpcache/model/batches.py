"""A model's inputs: a Dataset of what a program passes, and a Dataset's batches of pixels or token ids."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mpcache.data.dataset import Dataset, Item, Skipped, Text, TextDataset, valid_text
from mpcache.data.images.loader import Flaws, Loader, Request
from mpcache.data.images.samples import IN_MEMORY, MemoryReader
from mpcache.data.images.workers import Decoders
from mpcache.data.tokenising import Tokenised, truncation_warnings
from mpcache.errors import MpcacheError
from mpcache.export.metadata import Metadata
from mpcache.runtime.progress import warn
from mpcache.specs import TextSpec

ONE_IMAGE = (str, os.PathLike, bytes, bytearray, memoryview, Image.Image, Mapping, io.IOBase)
TEXTS_FOR_AN_IMAGE = 4  # in a batch
BATCHES_SORTED_TOGETHER = 16

Batches = Iterator[tuple[list[int], np.ndarray]]  # positions in the dataset, and their inputs


def given_dataset(given: Any, metadata: Metadata) -> tuple[Dataset, list[Any]]:
    """Return a dataset of one input or several, and a list of them."""
    if isinstance(metadata.backbone, TextSpec):
        texts = _listed_texts(given, len(metadata.backbone.preprocessing.columns))
        keyed = {str(index): text for index, text in enumerate(texts)}
        return TextDataset(Path(IN_MEMORY), [Item(key, "", "") for key in keyed], texts=keyed), texts
    images = listed_images(given)
    reader = MemoryReader({"": [{"image": image} for image in images]})
    return Dataset(Path(IN_MEMORY), [Item(key, "", "") for key in reader.keys("")], memory=reader), images


def listed_images(images: Any) -> list[Any]:
    """An array of two or three dimensions is one image, and one of four is several."""
    if hasattr(images, "iloc"):  # pandas
        images = images.iloc[:, 0] if images.shape[1:] == (1,) else images
        if images.ndim > 1:
            raise MpcacheError("Give the DataFrame's column of images, and not all its columns.")
    is_one = isinstance(images, ONE_IMAGE) or getattr(images, "ndim", None) in (2, 3)
    if is_one or not isinstance(images, Iterable):
        images = [images]
    return [image.read() if isinstance(image, io.IOBase) else image for image in images]


def _listed_texts(given: Any, parts: int) -> list[Text]:
    """Take one text or several. For a model of pairs, each is two strings."""
    if hasattr(given, "shape"):  # an array or a DataFrame, whose rows are meant
        given = np.asarray(given).tolist()
    listed = [given] if isinstance(given, str) else list(given)
    if parts == 2 and isinstance(given, tuple) and all(isinstance(part, str) for part in listed):
        listed = [listed]
    texts = [tuple(text) if isinstance(text, tuple | list) else (text,) for text in listed]
    if not all(len(text) == parts and all(isinstance(part, str) for part in text) for text in texts):
        raise MpcacheError(f"The model takes a list of {'strings' if parts == 1 else 'pairs of strings'}.")
    return [tuple(map(valid_text, text)) for text in texts]


def input_batches(
    dataset: Dataset,
    metadata: Metadata,
    size: int,
    accelerated: bool = False,
    skipped: list[Skipped] | None = None,
) -> Batches:
    """Unreadable images join `skipped`. Without that list they are an error, so that no position is lost."""
    if isinstance(dataset, TextDataset) != bool(metadata.tokenizer):
        expected = "text" if metadata.tokenizer else "images"
        raise MpcacheError(f"The model reads {expected}, and these are {dataset.noun}.")
    if isinstance(dataset, TextDataset):
        yield from _text_batches(dataset, str(metadata.tokenizer), TEXTS_FOR_AN_IMAGE * size)
        return
    items = dataset.items
    starts = range(0, len(items), size)
    chunks = (items[start : start + size] for start in starts)
    requests = ([Request(item.path, item.content) for item in chunk] for chunk in chunks)
    loader = Loader(dataset.reader, metadata.backbone.preprocessing, window_is_fixed=True)
    flaws = Flaws()
    with Decoders(None, accelerated) as decoders:
        for start, batch in zip(starts, decoders.load_ahead(loader, requests), strict=True):
            for offset, reason in batch.failures.items():
                if skipped is None:
                    raise MpcacheError(f"{dataset.reader.place(items[start + offset].path)}: {reason}.")
                skipped.append(Skipped(items[start + offset].path, reason))
            count = len(batch.pixels) + len(batch.failures)
            if readable := [start + offset for offset in range(count) if offset not in batch.failures]:
                yield readable, batch.pixels
            flaws.add(batch.flaws)
    warn(flaws.warnings())


def _text_batches(dataset: TextDataset, tokenizer: str, size: int) -> Batches:
    """Texts of similar length share a batch, so that little is padding."""
    texts = Tokenised(tokenizer, [dataset.texts[item.path] for item in dataset.items])
    warn(truncation_warnings(texts.truncated, len(dataset.items), texts.max_length))
    window = size * BATCHES_SORTED_TOGETHER
    for start in range(0, len(dataset.items), window):
        order = start + np.argsort(texts.lengths[start : start + window], stable=True)
        for rows in np.split(order, range(size, len(order), size)):
            yield rows.tolist(), texts.batch(rows)
