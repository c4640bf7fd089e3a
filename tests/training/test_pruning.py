import copy
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import mpcache
from mpcache.runs.run import Run
from mpcache.training import pruning
from mpcache.training.fitting import Fitter

OPTIONS = tiny.tunable("vit") | {
    "head": "linear",
    "tune": "e2vpt",
    "prompts": 5,
    "batch_size": 12,
    "epochs": 2,
}


def test_scores_equal_finite_differences(images, monkeypatch):
    calls, importance = [], pruning.importance

    def checked(network, mask, split, objective, batch):
        found = importance(network, mask, split, objective, batch)
        double = copy.deepcopy(network).double().eval()
        pixels, targets = map(torch.cat, zip(*split.in_order(), strict=True))

        @torch.no_grad()
        def slope(place):
            losses = []
            for step in (1e-5, -1e-5):
                pruning.find_prompts(double).mask = mask.double()
                pruning.find_prompts(double).mask[place] *= 1 + step
                losses.append(objective.losses(double.head(double.backbone(pixels)), targets))
            return ((losses[0] - losses[1]) / 2e-5).abs().mean().item()

        np.testing.assert_allclose(found["tokens"], [slope(k) for k in range(5)], rtol=1e-2)
        for k, j in enumerate([0, 3, 7, 12, 15]):
            assert found["segments"][k, j].item() == pytest.approx(slope((k, j)), rel=1e-2)
        calls.append(found)
        return found

    monkeypatch.setattr(pruning, "importance", checked)
    mask = np.array(mpcache.probe(images, prune_tokens=0.4, prune_segments=0.2, **OPTIONS)["pruning"]["mask"])
    first, rescored = calls
    assert set(np.flatnonzero(~mask.any(1))) == set(first["tokens"].argsort()[:2].tolist())
    for kept, scores in zip(mask[mask.any(1)], rescored["segments"][mask.any(1)], strict=True):
        assert set(np.flatnonzero(kept == 0)) == set(scores.argsort()[:3].tolist())


def test_rewinding_restores_the_start_and_pruned_entries_stay_zero(images, monkeypatch):
    starts, train = [], Fitter.train

    def noting(fitter, model, *arguments, **options):
        starts.append({name: values.detach().clone() for name, values in model.named_parameters()})
        return train(fitter, model, *arguments, **options)

    monkeypatch.setattr(Fitter, "train", noting)
    result = mpcache.probe(images, "run", prune_tokens=0.4, prune_segments=0.2, ema=0.9, **OPTIONS)
    mask, (first, rewound) = torch.tensor(result["pruning"]["mask"]), starts  # a segment is one entry wide
    for name, values in first.items():
        assert torch.equal(rewound[name], values * mask if "prompts.tokens" in name else values)
    assert result["pruning"]["share"] == pytest.approx(0.5125)
    assert result["pruning"]["parameters_left"] == result["trainable_parameters"] - 2 * 41

    run = Run.load(Path("run"))
    stored = [values for name, values in run.weights.items() if "prompts.tokens" in name]
    assert len(stored) == 2
    assert all(np.array_equal(values != 0, mask) for values in stored)
    assert mpcache.evaluate("run", images)["metrics"] == result["metrics"]
    mpcache.export_onnx("run", "m.onnx", device="cpu")
    np.testing.assert_allclose(
        tiny.served("m.onnx", tiny.crops("run")), tiny.served("run", tiny.crops("run")), atol=1e-3
    )
    assert 'alt="Pruning mask"' in Path("run/report.html").read_text()
    continued = mpcache.probe(images, "next", init="run", **OPTIONS)
    assert (continued["pruning"]["mask"], continued["warnings"]) == (result["pruning"]["mask"], [])


def test_shares_that_prune_nothing_are_refused(images):
    with pytest.raises(mpcache.MpcacheError, match="none of 5 prompts"):
        mpcache.probe(images, prune_tokens=0.1, **OPTIONS)


def test_a_search_states_its_cost_and_resumes_at_every_stage(images, caplog):
    options = OPTIONS | {"prune_tokens": [0.2, 0.99], "prune_segments": [0.9, 0.99], "epochs": 1}
    with caplog.at_level("INFO", "mpcache"):
        whole = mpcache.probe(images, "whole", **options)["pruning"]
    assert (
        caplog.text.index("retrainings (2)") < caplog.text.index("Estimated") < caplog.text.index("Epoch 1")
    )
    assert [(tried["tokens"], tried["segments"]) for tried in whole["tried"]] == [(1, 12), (4, 12)]
    assert whole["share"] == max(whole["tried"], key=lambda t: (t["val_top1"], t["share"]))["share"]
    for _ in range(6):  # a training, three scorings and two retrainings
        with tiny.stopped_after_a_save():
            mpcache.probe(images, "resumed", **options)
    assert mpcache.probe(images, "resumed", **options)["pruning"] == whole
    assert tiny.same_weights("whole", "resumed")
