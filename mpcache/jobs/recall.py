"""How well summaries find images of their own class."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from mpcache import files
from mpcache.cache.formats import is_cache_path
from mpcache.data.audit import audit
from mpcache.data.dataset import Dataset, Item
from mpcache.data.loader import Request
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.devices import resolve_device
from mpcache.errors import MpcacheError, require_choice, require_seed
from mpcache.files import StrPath
from mpcache.isolation import isolated
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.classifiers import classify_files
from mpcache.jobs.held_out import leak_warnings, open_labelled, with_splits
from mpcache.jobs.run_classifier import RunEmbedder
from mpcache.overwriting import require_replaceable
from mpcache.progress import warn
from mpcache.report.documents import is_page
from mpcache.report.embeddings import embeddings_page
from mpcache.specs import CLASSIFICATION, Json
from mpcache.training import retrieval


@isolated
def recall(
    source: StrPath,
    output: StrPath | None = None,
    *,
    run: StrPath | None = None,
    split: str | None = None,
    seed: int = 0,
    root: StrPath | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    label_case: str | None = None,
    device: str = "auto",
    strict: bool = False,
    force: bool = False,
) -> Json:
    """Recall@K within the test split, of a cache's summaries or those of a `run`'s backbone.

    The map into the Poincaré ball is trained on the training split.
    """
    arguments, source = Arguments(locals()), Path(source)
    require_seed(seed)
    path, processor = (
        Path(output) if output else files.named_after(source, "-recall.html"),
        resolve_device(device),
    )
    if path.suffix.lower() != ".html" or path.is_dir():
        raise MpcacheError(f"The report is one .html file, and cannot be {path}.")
    require_replaceable(path, force, "a report", is_page)
    if not (is_cache_path(source) or run):
        raise MpcacheError(f"{source} is no cache. Run `mpcache extract` on it, or give a run with --run.")
    cache, dataset = open_labelled(arguments, arguments.source())
    if dataset.task != CLASSIFICATION:
        raise MpcacheError(f"Recall needs one class for each image, and {source} has {dataset.task} targets.")
    items = with_splits(dataset.items)
    split = split or ("test" if any(item.split == "test" for item in items) else "val")
    require_choice("split", split, ("val", "test"))
    if sum(item.split == split for item in items) < 2:
        raise MpcacheError(f"{source} has under two {split} images, so there is nothing to search.")
    items = [item for item in items if item.split in ("train", split)]
    warnings = audit(dataset) if cache else []
    if run:
        embedder = RunEmbedder(Path(run), device, "fp32")
        items, values = _embedded(embedder, dataset, items, strict)
        warnings += leak_warnings(dataset.root, items, embedder.trained_on) if embedder.is_tuned else []
    else:
        assert cache
        values = cache.gather("summary", cache.catalog.rows(items))

    summaries = torch.from_numpy(values).to(processor)
    labels = dataset.targets.encode([item.label for item in items])
    is_train = np.array([item.split == "train" for item in items])
    searched, kinds = summaries[~is_train], labels[~is_train]
    spaces = {"cosine": retrieval.Space(F.normalize(searched), retrieval.cosine_distances)}
    if to_ball := retrieval.trained_map(summaries[is_train], labels[is_train], seed):
        spaces["poincare"] = retrieval.Space(to_ball(searched), retrieval.poincare_distances)
    else:
        warnings.append("The map into the Poincaré ball needs two training images of two classes.")
    if alone := int((np.bincount(kinds) == 1).sum()):
        warnings.append(f"{alone:,} {split} images are the only ones of their class, and count as misses.")
    warn(warnings)
    results = {
        "report": str(path),
        "split": split,
        "images": len(kinds),
        "recall": {name: retrieval.recall_at_k(space, kinds) for name, space in spaces.items()},
        "warnings": warnings,
        "skipped": [skip._asdict() for skip in dataset.skipped],
    }
    files.write_whole(path, embeddings_page(results, str(run or source), spaces, kinds, dataset.classes))
    return results


def _embedded(
    embedder: RunEmbedder, dataset: Dataset, items: list[Item], strict: bool
) -> tuple[list[Item], np.ndarray]:
    """The readable images, and their summaries."""
    requests = [Request(item.path, item.content) for item in items]
    batches = list(classify_files(embedder, dataset.root, requests, dataset.skipped))
    read = [items[position] for positions, _ in batches for position in positions]
    enough = sum(item.split != "train" for item in read) > 1
    refuse_skipped(dataset.root, dataset.skipped, strict=strict, any_left=enough)
    report_skipped(dataset.skipped)
    return read, np.concatenate([summaries for _, summaries in batches])
