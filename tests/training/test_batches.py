"""Whatever store holds the tokens, a batch must pair each label with its own image's features."""

import numpy as np
import pytest
import tiny
import torch

import mpcache
from mpcache.cache.reader import Cache
from mpcache.runtime.ranks import Ranks
from mpcache.training import token_stores
from mpcache.training.cached_split import CachedSplit

DEVICES = ["cpu", pytest.param(tiny.GPU, marks=pytest.mark.cuda, id="gpu")]


@pytest.fixture(scope="module")
def viewed(tmp_path_factory):
    root = tiny.class_folders(tmp_path_factory.mktemp("batches") / "data", 100)
    mpcache.extract(root, root.with_suffix(".h5"), views=1, val_fraction=0, dtype="int8", **tiny.OPTIONS)
    return root.with_suffix(".h5")


@pytest.mark.parametrize("store", ["default", "resident", "streamed"])
@pytest.mark.parametrize("device", DEVICES)
def test_an_epoch_shows_one_view_of_each_image(device, store, viewed, monkeypatch):
    cache = Cache(viewed)
    if store == "resident":  # the GPU's store, which also works on a CPU
        monkeypatch.setattr(
            token_stores,
            "Mapped",
            lambda c, d: token_stores.Resident(c, ["scales", "tokens"], np.arange(600), d, 2**16),
        )
    dataset, limit = cache.catalog.dataset, 600_000 if store == "streamed" else None
    split = CachedSplit(
        cache,
        dataset.items,
        torch.device(device),
        Ranks(),
        with_tokens=True,
        views=1,
        max_bytes=limit,
    )
    assert split.is_streamed == (store == "streamed")
    row_by_key = {summary.tobytes(): row for row, summary in enumerate(tiny.stock(viewed, "summary"))}
    tokens = tiny.stock(viewed, "tokens") * tiny.stock(viewed, "scales")[:, :, None]
    rows, places = [], set()
    for features, labels in split.shuffled(32, 5, np.random.default_rng(0)):
        assert len(labels) == 32
        assert len(labels.unique()) > 1  # though the cache is sorted by class
        for summary, kept, label in zip(
            *(values.cpu().numpy() for values in (*features, labels)), strict=True
        ):
            rows.append(row := row_by_key[summary.tobytes()])
            assert label == row % 300 // 100
            matches = (kept[:, None] == tokens[row]).all(axis=2)
            assert matches.any(axis=1).all()
            assert len(set(matches.argmax(axis=1))) == 5
            places |= set(matches.argmax(axis=1))
    assert sorted(row % 300 for row in set(rows)) == list(range(300))
    assert 100 < sum(row >= 300 for row in set(rows)) < 200
    assert places == set(range(16))
    assert np.array_equal(torch.cat([b.inputs.tokens for b in split.in_order()]).cpu(), tokens[:300])


@pytest.mark.skipif(not token_stores.Path("/proc/self/cgroup").exists(), reason="no control groups")
def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text("1000\n")
    monkeypatch.setattr(token_stores, "CGROUPS", tmp_path)
    assert token_stores.free_host_memory() == 0
