"""Recall@K: how often an image's nearest neighbours by summary include its own class.

It is measured by cosine distance, and in the Poincaré ball of Ermolov et al. (CVPR 2022).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.manifold import TSNE
from torch import Tensor, nn

from mpcache.config.inputs import SourceConfig
from mpcache.config.jobs import ExecutionConfig
from mpcache.data.checks import dataset_warnings, refuse_skipped, report_skipped, seen_before
from mpcache.data.dataset import Dataset, Item
from mpcache.data.scan import identified
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError, require_choice
from mpcache.model.opening import open_labelled
from mpcache.model.torch_model import TorchModel
from mpcache.report import charts
from mpcache.report.cells import SPACES, recall_cells
from mpcache.report.templates import TEMPLATES
from mpcache.runs.run import Run
from mpcache.runtime.devices import resolve_device, seeded
from mpcache.runtime.files import StrPath
from mpcache.runtime.outputs import DIGEST_NAME, FileKind, Output
from mpcache.runtime.progress import progress, warn
from mpcache.specs import Json

KS = (1, 2, 4, 8)
DISTANCES_AT_A_TIME = 2**22
BALL_WIDTH = 128
CURVATURE = 0.1
CLIP = 2.3
TEMPERATURE = 0.2
STEPS = 300
LR = 1e-3
CLASSES_IN_A_BATCH = 128
DRAWN_CLASSES = 10
DRAWN_OF_A_CLASS = 60
RECALL_PAGE = FileKind(
    "a report", b"<footer>Written by mpcache ", lambda digest: f"<!-- {DIGEST_NAME} {digest} -->\n".encode()
)


class Space(NamedTuple):
    points: Tensor
    distances: Callable[[Tensor, Tensor], Tensor]  # [m, width], [n, width] → [m, n]


class PoincareMap(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, BALL_WIDTH)
        nn.init.orthogonal_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, summaries: Tensor) -> Tensor:
        """Map summaries into the ball. Clipping keeps points well inside, so they need no cap at its edge."""
        tangent = self.linear(summaries)
        tangent = tangent * (CLIP / (tangent.norm(dim=1, keepdim=True) + 1e-5)).clamp_max(1)
        length = (math.sqrt(CURVATURE) * tangent.norm(dim=1, keepdim=True)).clamp_min(1e-12)
        return tangent * length.tanh() / length


def cosine_distances(unit_rows: Tensor, unit_columns: Tensor) -> Tensor:
    return 1 - unit_rows @ unit_columns.T


def poincare_distances(rows: Tensor, columns: Tensor) -> Tensor:
    """Compute pairwise distances from inner products, so that no [m, n, width] array is formed."""
    products = rows @ columns.T
    x2 = rows.square().sum(1, keepdim=True)
    y2 = columns.square().sum(1)
    squared = (x2 + y2 - 2 * products) / (1 - 2 * CURVATURE * products + CURVATURE**2 * x2 * y2)
    return 2 / math.sqrt(CURVATURE) * (CURVATURE * squared).clamp_min(1e-12).sqrt().atanh()


def trained_map(summaries: Tensor, labels: np.ndarray, seed: int) -> PoincareMap | None:
    """Train the map on batches of two images per class. Return None unless two classes have two images."""
    _, counts = np.unique(labels, return_counts=True)
    order = np.argsort(labels, kind="stable")
    starts = counts.cumsum() - counts
    starts = starts[counts > 1]
    counts = counts[counts > 1]
    if len(counts) < 2:
        return None
    with seeded(seed):
        model = PoincareMap(summaries.shape[1]).to(summaries.device)
    random = np.random.default_rng(seed)
    size = min(CLASSES_IN_A_BATCH, len(counts))
    partners = torch.arange(2 * size, device=summaries.device).roll(size)
    optimiser = torch.optim.AdamW(model.parameters(), LR)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for _ in range(STEPS):
        drawn = random.choice(len(counts), size, replace=False)
        first = random.integers(counts[drawn])
        second = (first + random.integers(1, counts[drawn])) % counts[drawn]
        points = model(summaries[order[np.concatenate([starts[drawn] + first, starts[drawn] + second])]])
        scores = (-poincare_distances(points, points) / TEMPERATURE).fill_diagonal_(-math.inf)
        optimiser.zero_grad()
        F.cross_entropy(scores, partners).backward()
        optimiser.step()
        schedule.step()
    return model.requires_grad_(False)


def recall_at_k(space: Space, labels: np.ndarray) -> dict[str, float]:
    """The fraction of the points that have one of their class among their K nearest others."""
    points, distances = space
    classes = torch.from_numpy(labels).to(points.device)
    hits = np.zeros(len(KS))
    step = max(1, DISTANCES_AT_A_TIME // len(points))
    nearest = min(KS[-1], len(points) - 1)
    with progress("Searching", len(points)) as advance:
        for start in range(0, len(points), step):
            block = distances(points[start : start + step], points)
            block.diagonal(start).fill_(math.inf)
            neighbours = block.topk(nearest, largest=False).indices
            is_kin = classes[neighbours] == classes[start : start + step, None]
            hits += [is_kin[:, :k].any(1).sum().item() for k in KS]
            advance(len(block))
    return {f"recall_at_{k}": float(found / len(points)) for k, found in zip(KS, hits, strict=True)}


def _page(
    results: Json, name: str, spaces: dict[str, Space], labels: np.ndarray, classes: list[str]
) -> bytes:
    counts = np.bincount(labels)
    largest = [label for label in np.argsort(-counts, kind="stable")[:DRAWN_CLASSES] if counts[label]]
    random = np.random.default_rng(0)
    members = [random.permutation(np.flatnonzero(labels == label))[:DRAWN_OF_A_CLASS] for label in largest]
    drawn = np.concatenate(members)
    colours = np.repeat(charts.PALETTE[: len(members)], [len(some) for some in members])
    pictures = {
        SPACES[space]: charts.points(_flattened(distances(points[drawn], points[drawn])), colours)
        for space, (points, distances) in spaces.items()
    }
    html = TEMPLATES.get_template("embeddings.html").render(
        **results,
        name=name,
        table=recall_cells(results),
        pictures=pictures,
        legend=[(classes[label], colour) for label, colour in zip(largest, charts.PALETTE, strict=False)],
    )
    return html.encode()


def _flattened(distances: Tensor) -> np.ndarray:
    layout = TSNE(
        metric="precomputed", init="random", perplexity=min(30, (len(distances) - 1) / 3), random_state=0
    )
    return layout.fit_transform(distances.clamp_min(0).cpu().numpy())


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
    device = resolve_device(execution.device)
    if not (source.is_cache or run):
        raise MpcacheError(f"{source} is not a cache. Run `mpcache extract` on it, or give --run.")
    dataset, cache = open_labelled(source, config)
    if not dataset.task.has_one_label:
        raise MpcacheError(f"Recall needs one class for each image, and {source} has {dataset.task} targets.")
    items = dataset.with_default_split("test").items
    split = split or ("test" if any(item.split == "test" for item in items) else "val")
    require_choice("split", split, ("val", "test"))
    if sum(item.split == split for item in items) < 2:
        raise MpcacheError(f"{source} has fewer than two {split} images, so there is nothing to search.")
    items = [item for item in items if item.split in ("train", split)]
    warnings = dataset_warnings(dataset) if cache else []
    if run:
        model = TorchModel(Run.load(Path(run)), execution.device)
        items, values = _embedded(model, replace(dataset, items=items), execution.strict)
        if model.run.tuning:
            held_out = identified(replace(dataset, items=[item for item in items if item.split == split]))
            warnings += seen_before(held_out.items, model.run.trained_on, "The run", dataset.noun)
    else:
        assert cache
        values = cache.summaries(items)

    summaries = torch.from_numpy(values).to(device)
    labels = dataset.targets(items)
    is_train = np.array([item.split == "train" for item in items])
    searched = summaries[~is_train]
    searched_labels = labels[~is_train]
    spaces = {"cosine": Space(F.normalize(searched), cosine_distances)}
    if to_ball := trained_map(summaries[is_train], labels[is_train], seed):
        spaces["poincare"] = Space(to_ball(searched), poincare_distances)
    else:
        warnings.append("The map into the Poincaré ball needs two classes with two training images each.")
    if alone := int((np.bincount(searched_labels) == 1).sum()):
        warnings.append(f"{alone:,} {split} images are the only ones of their class, and count as misses.")
    warn(warnings)
    results = {
        "report": str(page.path),
        "split": split,
        "images": len(searched_labels),
        "recall": {name: recall_at_k(space, searched_labels) for name, space in spaces.items()},
        "warnings": warnings,
        "skipped": [skip._asdict() for skip in dataset.skipped],
    }
    page.write(_page(results, str(run or source), spaces, searched_labels, dataset.classes))
    return results


def _embedded(model: TorchModel, dataset: Dataset, strict: bool) -> tuple[list[Item], np.ndarray]:
    """The readable images, and their summaries."""
    batches = list(model.outputs(dataset, None, dataset.skipped))
    read = [dataset.items[position] for positions, _ in batches for position in positions]
    enough = sum(item.split != "train" for item in read) > 1
    refuse_skipped(dataset, dataset.skipped, strict=strict, any_left=enough)
    report_skipped(dataset.skipped)
    return read, np.concatenate([outputs.summary for _, outputs in batches])
