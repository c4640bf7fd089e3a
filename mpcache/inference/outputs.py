"""A model's outputs for a dataset: from its cache if that suits the model, or else from its images."""

from collections.abc import Iterator
from functools import partial

from mpcache.allocator import keep_freed_memory
from mpcache.cache.reader import Cache
from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.loader import Request
from mpcache.errors import MpcacheError
from mpcache.inference.classifiers import BlockReader, Classifier, Outputs, classify_files
from mpcache.inference.texts import classify_texts
from mpcache.progress import progress
from mpcache.specs import LARGE_JPEG_PIXELS
from mpcache.text.dataset import TextDataset

BATCH_OF_TOKENS, BATCH_OF_SUMMARIES = 32, 2048


def outputs_for(
    classifier: Classifier, cache: Cache | None, dataset: Dataset, items: list[Item], skipped: list[Skipped]
) -> Iterator[tuple[list[int], Outputs]]:
    """Yield each batch's positions in `items` and its outputs. The cache is used if it suits the model."""
    if isinstance(dataset, TextDataset):
        batches = classify_texts(classifier, [dataset.texts[item.path] for item in items])
    elif not (cache and _reads_cache(classifier, cache)):
        requests = [Request(item.path, item.content) for item in items]
        yield from classify_files(classifier, dataset.reader, requests, skipped)
        return
    elif isinstance(classifier, BlockReader) and not classifier.takes_features:
        batches = classifier.from_blocks(cache, items)
    else:
        batches = _from_cache(classifier, cache, items)
    done = 0
    with progress("Scoring", len(items), dataset.noun) as advance:
        for outputs in batches:
            count = len(outputs.values)
            yield list(range(done, done + count)), outputs
            done += count
            advance(count)


def _reads_cache(classifier: Classifier, cache: Cache) -> bool:
    return classifier.takes_features or (
        isinstance(classifier, BlockReader) and classifier.can_start_in(cache)
    )


def decoding_warnings(classifier: Classifier, cache: Cache | None) -> list[str]:
    if not (cache and _reads_cache(classifier, cache)):
        return []
    if cache.layout.backbone.preprocessing.decoding == classifier.backbone.preprocessing.decoding:
        return []
    return [
        f"{cache.path} and the model treat colour profiles, and JPEGs of over {LARGE_JPEG_PIXELS:,} pixels, "
        "differently. If you have such images, give the images for the model's exact figures."
    ]


def require_features(classifier: Classifier, cache: Cache) -> None:
    """Refuse a cache unless the model can answer from it without any image."""
    if differing := cache.layout.backbone.conflicts_with(classifier.backbone):
        raise MpcacheError(
            f"{cache.path} holds other features than the model was trained on: its "
            f"{'; '.join(differing[:8])}. Give the images instead, or extract them with the model's settings."
        )
    if not _reads_cache(classifier, cache):
        needs = classifier.needed_blocks if isinstance(classifier, BlockReader) else None
        if needs:
            raise MpcacheError(
                f"{cache.path} lacks features that the run reads. Extract it with --blocks "
                f"{','.join(map(str, needs))} and without --summary-only, or give the images instead."
            )
        raise MpcacheError(
            f"The model starts from images, so it cannot read the features in {cache.path}. Give the images, "
            "or a run that was trained on cached features."
        )
    if classifier.takes_features and classifier.reads_tokens:
        cache.require_tokens()


def _from_cache(classifier: Classifier, cache: Cache, items: list[Item]) -> Iterator[Outputs]:
    require_features(classifier, cache)
    keep_freed_memory()
    # PyTorch widens float16 several times as fast as NumPy does.
    read_tokens = cache.token_values if cache.layout.dtype == "int8" else partial(cache.gather, "tokens")
    rows, size = cache.catalog.rows(items), BATCH_OF_TOKENS if classifier.reads_tokens else BATCH_OF_SUMMARIES
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        tokens = read_tokens(batch) if classifier.reads_tokens else None
        yield classifier.from_features(cache.gather("summary", batch), tokens)
