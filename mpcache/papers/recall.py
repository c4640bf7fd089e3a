"""Measuring Recall@K: how often an image's nearest neighbours by summary include its own class."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from mpcache.config.inputs import SourceConfig
from mpcache.config.jobs import ExecutionConfig
from mpcache.data.checks import dataset_warnings
from mpcache.data.dataset import Dataset, Item
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.data.sources import Source
from mpcache.devices import resolve_device
from mpcache.errors import MpcacheError, require_choice
from mpcache.evaluation import retrieval
from mpcache.files import StrPath
from mpcache.model.opening import leak_warnings, open_labelled, with_splits
from mpcache.model.torch_model import TorchModel
from mpcache.outputs import DIGEST_NAME, FileKind, Output
from mpcache.progress import warn
from mpcache.report.embeddings import embeddings_page
from mpcache.runs.run import Run
from mpcache.specs import Json

RECALL_PAGE = FileKind(
    "a report", b"<footer>Written by mpcache ", lambda digest: f"<!-- {DIGEST_NAME} {digest} -->\n".encode()
)


def measure_recall(
    source: Source,
    config: SourceConfig,
    run: StrPath | None,
    split: str | None,
    seed: int,
    execution: ExecutionConfig,
    page: Output,
) -> Json:
    """Measure Recall@K, and write its page."""
    device, strict, processor = execution.device, execution.strict, resolve_device(execution.device)
    if not (source.is_cache or run):
        raise MpcacheError(f"{source} is not a cache. Run `mpcache extract` on it, or give --run.")
    dataset, cache = open_labelled(source, config)
    if not dataset.task.has_one_label:
        raise MpcacheError(f"Recall needs one class for each image, and {source} has {dataset.task} targets.")
    items = with_splits(dataset.items)
    split = split or ("test" if any(item.split == "test" for item in items) else "val")
    require_choice("split", split, ("val", "test"))
    if sum(item.split == split for item in items) < 2:
        raise MpcacheError(f"{source} has fewer than two {split} images, so there is nothing to search.")
    items = [item for item in items if item.split in ("train", split)]
    warnings = dataset_warnings(dataset) if cache else []
    if run:
        model = TorchModel(Run.load(Path(run)), device)
        items, values = _embedded(model, replace(dataset, items=items), strict)
        if model.run.tuning:
            warnings += leak_warnings(replace(dataset, items=items), model.trained_on)
    else:
        assert cache
        values = cache.gather("summary", cache.catalog.rows(items))

    summaries = torch.from_numpy(values).to(processor)
    labels = dataset.targets(items)
    is_train = np.array([item.split == "train" for item in items])
    searched, kinds = summaries[~is_train], labels[~is_train]
    spaces = {"cosine": retrieval.Space(F.normalize(searched), retrieval.cosine_distances)}
    if to_ball := retrieval.trained_map(summaries[is_train], labels[is_train], seed):
        spaces["poincare"] = retrieval.Space(to_ball(searched), retrieval.poincare_distances)
    else:
        warnings.append("The map into the Poincaré ball needs two classes with two training images each.")
    if alone := int((np.bincount(kinds) == 1).sum()):
        warnings.append(f"{alone:,} {split} images are the only ones of their class, and count as misses.")
    warn(warnings)
    results = {
        "report": str(page.path),
        "split": split,
        "images": len(kinds),
        "recall": {name: retrieval.recall_at_k(space, kinds) for name, space in spaces.items()},
        "warnings": warnings,
        "skipped": [skip._asdict() for skip in dataset.skipped],
    }
    page.write(embeddings_page(results, str(run or source), spaces, kinds, dataset.classes))
    return results


def _embedded(model: TorchModel, dataset: Dataset, strict: bool) -> tuple[list[Item], np.ndarray]:
    """The readable images, and their summaries."""
    batches = list(model.outputs(dataset, None, dataset.skipped))
    read = [dataset.items[position] for positions, _ in batches for position in positions]
    enough = sum(item.split != "train" for item in read) > 1
    refuse_skipped(dataset, dataset.skipped, strict=strict, any_left=enough)
    report_skipped(dataset.skipped)
    return read, np.concatenate([outputs.summary for _, outputs in batches])
