"""Stripes of random phase, on which only a sound training of the tokens' moments scores well."""

import pytest
import tiny

import mpcache
from mpcache.training.optimiser import Optimiser

pytestmark = pytest.mark.usefixtures("shortcuts")
STEPS = {"width": 64, "epochs": 12, "batch_size": 16, "lr": 5e-3, "device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    root = tiny.stripes(tmp_path_factory.mktemp("learning") / "stripes", {"train": 20, "val": 8, "test": 25})
    options = tiny.OPTIONS | {"img_size": 32, "backbone_args": {"depth": 1, "patch_size": 8}}
    return mpcache.extract(root, root.with_suffix(".h5"), **options)["cache"]


def top1(cache, **options):
    return mpcache.probe(cache, "run", force=True, **options)["metrics"]["test"]["top1"]


def test_moment_probing_learns_what_a_linear_probe_cannot(stripes):
    assert top1(stripes, head="linear") < 0.6
    assert top1(stripes, **STEPS) > 0.9


@pytest.mark.parametrize("fault", ["no gradient below the classifiers", "one step only"])
def test_a_broken_optimiser_scores_far_less(fault, stripes, monkeypatch):
    update = Optimiser.update

    def broken(optimiser):
        if fault == "one step only" and any(optimiser.counts.values()):
            return
        for name, values in optimiser.parameters.items():
            if fault != "one step only" and "order" not in name:
                values.grad.zero_()
        update(optimiser)

    monkeypatch.setattr(Optimiser, "update", broken)
    assert top1(stripes, **STEPS) < 0.8
