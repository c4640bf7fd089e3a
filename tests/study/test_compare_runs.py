"""`compare` on runs that exist."""

import shutil
from pathlib import Path

import pytest
import tiny

import mpcache
from mpcache import MpcacheError


def test_finished_runs_get_the_figures_and_intervals_of_a_comparison(digits, cli):
    trained = mpcache.compare(digits, "trained", heads="linear,knn")
    before = tiny.contents(Path("trained"))
    for source in ([], [digits.with_suffix("")]):
        again = cli("compare", "trained/linear", "trained/knn", *source, "-o", "out", "--force", "--json")
        for found, wanted in zip(again["results"], trained["results"], strict=True):
            assert found["metrics"]["test"] == pytest.approx(wanted["metrics"]["test"])
            # Only a cache knows the look-alikes.
            assert found["interval"] == pytest.approx(wanted["interval"], abs=0.01 if source else 1e-9)
            assert found["versus_best"] == wanted["versus_best"] or source
        assert again["warnings"] == []
    tested = mpcache.compare(["trained/linear", "trained/knn", digits.with_suffix("") / "test"], "of-test")
    assert "optimistic" in tested["warnings"][-1]
    assert "trained/knn" in cli("compare", "trained/linear", "trained/knn").stdout
    with pytest.raises(MpcacheError, match="not a comparison of runs"):
        mpcache.compare(["trained/linear", "trained/knn"], "trained", force=True)
    assert tiny.contents(Path("trained")) == before


def test_a_run_with_fewer_classes_and_another_backbone_is_scored_on_the_images(images, cache, run):
    fewer = shutil.copytree(images, "fewer", ignore=shutil.ignore_patterns("green"))
    mpcache.probe(fewer, "old", head="linear", **tiny.OPTIONS | {"img_size": 32})
    result = mpcache.compare(["old", run, cache])
    old, new = result["results"]
    assert (old["metrics"]["test"]["top1"], new["metrics"]["test"]["top1"]) == (pytest.approx(2 / 3), 1)
    assert (old["versus_best"]["difference"], result["best"]) == (pytest.approx(-1 / 3), new)
    assert result["warnings"] == [
        "old: The model lacks these classes, so their images count as wrong: green.",
        "old cannot be the best, since it cannot predict green.",
    ]


def test_no_run_is_scored_on_what_any_was_trained_on(flat_images, cache, run):
    results = [mpcache.probe(flat_images, head, head=head, **tiny.OPTIONS) for head in ("linear", "knn")]
    assert [row["metrics"] for row in mpcache.compare(["linear", "knn"])["results"]] == [
        one["metrics"] for one in results
    ]
    mpcache.probe(cache, "refitted", head="linear", refit=True)
    result = mpcache.compare([run, "refitted"])
    assert result["best"]["metrics"].keys() == {"test"}
    assert "12 validation or test images are left out" in result["warnings"][0]


def test_what_does_not_apply_to_runs_is_refused(run, cache, images):
    shutil.copytree(run, "copy")
    with pytest.raises(MpcacheError, match="--epochs is for training"):
        mpcache.compare([run, "copy"], epochs=3)
    with pytest.raises(MpcacheError, match="two or more different runs"):
        mpcache.compare([run, cache])
    with pytest.raises(MpcacheError, match="on one dataset"):
        mpcache.compare([run, "copy", cache, images])
