"""The page of `recall`: its table, and each space in two dimensions."""

import numpy as np
from sklearn.manifold import TSNE
from torch import Tensor

from mpcache.evaluation.retrieval import Space
from mpcache.report import charts
from mpcache.report.cells import SPACES, recall_cells
from mpcache.report.templates import TEMPLATES
from mpcache.specs import Json

DRAWN_CLASSES, DRAWN_OF_A_CLASS = 10, 60


def embeddings_page(
    results: Json,
    name: str,
    spaces: dict[str, Space],
    labels: np.ndarray,
    classes: list[str],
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
