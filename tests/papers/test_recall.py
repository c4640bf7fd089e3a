import numpy as np
import pytest
import tiny
import torch
from sklearn.neighbors import NearestNeighbors

import mpcache
from mpcache.papers import recall


def test_the_ball_follows_its_formulas():
    torch.manual_seed(0)
    c, model = 0.1, recall.PoincareMap(200).double().requires_grad_(False)
    inputs = torch.randn(6, 200).double() * torch.tensor([0.01, 0.1, 0.2, 1, 10, 100])[:, None]
    points = model(inputs)
    for v, x in zip(model.linear(inputs), points, strict=True):
        v = v * min(1, 2.3 / (v.norm() + 1e-5))
        torch.testing.assert_close(x, torch.tanh(c**0.5 * v.norm()) * v / (c**0.5 * v.norm()))

    def distance(x, y):
        x = -x
        added = ((1 + 2 * c * x @ y + c * y @ y) * x + (1 - c * x @ x) * y) / (
            1 + 2 * c * x @ y + c**2 * (x @ x) * (y @ y)
        )
        return 2 / c**0.5 * torch.atanh(c**0.5 * added.norm()).item()

    wanted = [[distance(x, y) for y in points] for x in points]
    np.testing.assert_allclose(recall.poincare_distances(points, points), wanted, atol=1e-5)


def test_recall_is_scikit_learns_and_is_found_in_bounded_blocks(digits, monkeypatch):
    sizes, distances = [], recall.cosine_distances
    monkeypatch.setattr(recall, "DISTANCES_AT_A_TIME", 1000)
    summaries, labels = tiny.examples(digits, "test")
    neighbours = NearestNeighbors(metric="cosine").fit(summaries).kneighbors(n_neighbors=8)[1]
    wanted = {f"recall_at_{k}": (labels == labels[neighbours[:, :k]].T).any(0).mean() for k in (1, 2, 4, 8)}
    assert mpcache.recall(digits)["recall"]["cosine"] == pytest.approx(wanted)

    def watched(rows, columns):
        sizes.append(len(rows) * len(columns))
        return distances(rows, columns)

    recall.recall_at_k(recall.Space(torch.from_numpy(summaries), watched), labels)
    assert max(sizes) <= 1000 < len(labels) ** 2


def test_the_map_learns_to_ignore_noise():
    torch.manual_seed(0)
    labels = np.arange(2400) % 8
    summaries = torch.cat([torch.eye(8)[labels], torch.randn(2400, 24)], dim=1)
    maps = (recall.PoincareMap(32), recall.trained_map(summaries[:2000], labels[:2000], 0))
    spaces = (recall.Space(to_ball(summaries[2000:]), recall.poincare_distances) for to_ball in maps)
    before, after = (recall.recall_at_k(space, labels[2000:])["recall_at_1"] for space in spaces)
    assert after > before + 0.3


def test_a_runs_backbone_is_used_with_its_tuning(cli, digits, monkeypatch):
    monkeypatch.setattr(recall, "STEPS", 1)
    mpcache.probe(digits, "tuned", head="linear", tune="full", epochs=2, lr=3e-3, workers=0)
    mpcache.probe(digits, "frozen", head="knn")
    cached, frozen, tuned = (
        cli("recall", digits, *flags, "--split", "val", "--force", "--json")["recall"]["cosine"]
        for flags in ([], ["--run", "frozen"], ["--run", "tuned"])
    )
    assert cached == frozen != tuned
