import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from sklearn.linear_model import LogisticRegression

import mpcache
from mpcache import MpcacheError
from mpcache.config.recipes import BUILT_IN, MODES, read_recipe
from mpcache.data.sources import Source
from mpcache.heads import HEADS
from mpcache.specs import DEFAULT_BACKBONE
from mpcache.study.probe_settings import probe_config
from mpcache.tuning import TUNINGS

pytestmark = pytest.mark.usefixtures("shortcuts")

CPU = {"device": "cpu", "precision": "fp32"}


def settings(run):
    return mpcache.info(run)["settings"]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("paper", {"lr": [1e-4], "schedule": "epoch", "centring": "scalar", "mix": False}),
        ("paper-cub", {"lr": [1e-4], "ema": 0}),
        ("paper-nabirds", {"lr": [1e-4]}),
        ("paper-flowers", {"lr": [1e-2]}),
        ("paper-dogs", {"lr": [2.5e-4], "ema": 0.9998}),
        ("paper-cars", {"lr": [2e-4]}),
        ("paper-cifar100", {"lr": [1e-3], "ema": 0.99992}),
        ("paper-imagenet", {"lr": [1e-4], "cooldown": 0.3333}),
        ("mae-linear", {"lr": [0.1 * 36 / 256], "optimiser": "lars", "batch_norm": True}),
    ],
)
def test_built_in_recipes_on_a_cache_say_what_cannot_apply(name, wanted, cache):
    result = mpcache.probe(cache, "run", recipe=name, epochs=1, **CPU)
    assert settings("run").items() >= (wanted | {"epochs": 1}).items()
    notices = " ".join(result["warnings"])
    assert "was extracted: backbone" in notices
    assert "live training: crop, flip" in notices
    assert mpcache.info("run")["backbone"] == mpcache.info(cache)["backbone"]
    assert len(BUILT_IN) == 11  # these, vtab and superglue


def test_too_few_images_for_lars_get_a_warning_whose_advice_works(digits, cli):
    command = ["probe", digits, "--recipe", "mae-linear", "--force", "--json"]
    starved = cli(*command)
    factor = int(re.search(r"random start.* by about (\d+)", starved["warnings"][-1])[1])
    advised = cli(*command, "--base-lr", 0.1 * factor)
    assert "random start" not in " ".join(advised["warnings"])
    assert advised["metrics"]["val"]["top1"] > starved["metrics"]["val"]["top1"] + 0.2


def test_the_conditions_of_built_in_recipes_exist():
    layers = [layer for name in BUILT_IN for layer in read_recipe(name)]
    assert {name for layer in layers for name in layer.conditions} <= {*MODES, *HEADS, *TUNINGS}


def test_flags_override_a_file_which_overrides_what_it_extends(cli, cache):
    Path("mine").mkdir()
    Path("mine/base.toml").write_text('extends = "paper"\nwidth = 64\nbalance = true\nseeds = 2\n')
    text = 'extends = "base.toml"\nBatch-Size = 9\nbase_lr = 0.1\n'
    text += '[when."knn, mp"]\nepochs = 2\n[when.lora]\nepochs = 7'
    Path("mine/top.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    cli("probe", cache, "-o", "run", "--recipe", "mine/top.toml", "--no-balance", "--seed", 4, "--groups", 2)
    wanted = {"epochs": 2, "lr": [0.1 * 9 / 256], "width": 64, "groups": 2, "balance": False, "seed": 4}
    assert settings("run").items() >= wanted.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Did you mean epochs"),
        ('epochs = "3"', "takes a whole number"),
        ('flip = "false"', "takes true or false"),
        ("lr = [true]", "takes a number or a list"),
        ("force = true", "cannot set"),
        ("epochs: 3", "is not TOML"),
        ('extends = "r.toml"', "extends itself"),
        ('extends = "papers"', "is no recipe"),
        ("[when.mp2]\nepochs = 3", "no head, no tuning"),
        ('[when.mp]\nhead = "knn"', "belong above"),
        ("batch-size = 3\nbatch_size = 4", "two spellings"),
        ("lr = 0.1\nbase_lr = 0.1", "Give one of them"),
    ],
)
def test_a_faulty_recipe_is_refused(text, message, cache):
    Path("r.toml").write_text(text)
    with pytest.raises(MpcacheError, match=message):
        mpcache.probe(cache, "run", recipe="r.toml")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "paper", "epochs": 2, "seed": 3, "shots": 5, "width": 32, "lr": [0.01, 0.1]},
        {"head": "ridge", "refit": True},
        {"recipe": "mae-linear", "epochs": 2, "batch_size": 12, "lr": 100, **tiny.OPTIONS},
        {"recipe": "paper", "head": "mp+", "epochs": 1, "rank": 2, **tiny.OPTIONS},
    ],
)
def test_a_run_is_a_recipe_that_repeats_it(options, cache, images):
    source = images if "backbone" in options else cache
    first = mpcache.probe(source, "first", **CPU | options)
    again = mpcache.probe(source, "again", recipe="first", device="cpu", workers=0)
    assert tiny.same_weights("first", "again")
    assert (again["metrics"], again["warnings"]) == (first["metrics"], [])
    assert mpcache.evaluate("again", images)["metrics"]["test"] == first["metrics"]["test"]


def test_a_row_of_a_comparison_repeats_too(cache):
    mpcache.compare(cache, "rows", heads="gap", seeds=2, epochs=2, samples=False, **CPU)
    mpcache.probe(cache, "again", recipe="rows/gap-seed1", device="cpu")
    assert tiny.same_weights("rows/gap-seed1", "again")
    assert mpcache.info("again")["samples"] == 0


def test_a_runs_rate_for_another_head_gets_a_warning(cache):
    mpcache.probe(cache, "first", head="gap", epochs=1, **CPU)
    inherited = mpcache.probe(cache, "inherited", recipe="first", head="mlp")["warnings"]
    own = mpcache.probe(cache, "own", recipe="first", head="mlp", lr=0.02)["warnings"]
    assert inherited[:-1] == own
    assert "comes from the run first" in inherited[-1]


def test_flags_replace_only_what_they_contradict_in_a_recipe():
    Path("r.toml").write_text('head = "mp+"\nweights = "mine.safetensors"')
    config = probe_config(
        Source(Path("photos")), {"recipe": "r.toml", "tune": "lora", "backbone": DEFAULT_BACKBONE}
    )
    assert (config.train.head, config.train.tune, config.backbone.weights) == (
        "mp",
        "lora",
        "mine.safetensors",
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"refit": "no"}, "takes true or false"),
        ({"epochs": 2.5}, "takes a whole number"),
        ({"ema": "0.9"}, "takes a number"),
        ({"std": [1, float("nan"), 1]}, "--std"),
    ],
)
def test_a_keyword_of_the_wrong_kind_is_refused(keywords, message, images):
    with pytest.raises(MpcacheError, match=message):
        mpcache.probe(images, "run", **keywords)


def test_another_backbone_does_not_inherit_a_recipes_weights(images):
    Path("r.toml").write_text('backbone = "test_vit"\nweights = "none"')
    with pytest.raises(MpcacheError, match="no published weights"):
        mpcache.extract(images, "c.h5", recipe="r.toml", backbone="as_mlp_tiny")


@pytest.mark.parametrize("head", ["linear", "knn", "ridge", "mp"])
def test_a_refit_keeps_every_choice_and_never_reads_test_labels(head, digits, shuffled_digits):
    options = {"head": head, **CPU} | ({"epochs": 2, "lr": [1e-3, 1e-2], "width": 32} if head == "mp" else {})
    searched = mpcache.probe(digits, "searched", **options)
    refitted = mpcache.probe(digits, "refitted", refit=True, **options)
    mpcache.probe(shuffled_digits, "shuffled", refit=True, **options)
    assert (refitted["choices"], refitted["metrics"]["val"]) == (
        searched["choices"],
        searched["metrics"]["val"],
    )
    assert tiny.same_weights("refitted", "shuffled")
    assert not tiny.same_weights("refitted", "searched")
    if head == "linear":
        both = map(np.concatenate, zip(*(tiny.examples(digits, s) for s in ("train", "val")), strict=True))
        oracle = LogisticRegression(C=1 / searched["choices"]["penalty"], solver="newton-cg", tol=1e-6)
        assert (
            tiny.relative_error(tiny.weights("refitted")["classifier.weight"], oracle.fit(*both).coef_) < 0.05
        )


def test_a_refit_equals_training_on_both_splits_with_the_chosen_settings(images):
    merged = shutil.copytree(images, Path("merged"))
    rows = [
        (p.relative_to(merged), p.parent.name)
        for s in ("train", "val")
        for p in sorted(merged.glob(f"{s}/*/*"))
    ]
    Path("merged/both.csv").write_text("path,label\n" + "".join(f"{p},{label}\n" for p, label in rows))
    options = {"recipe": "vtab", "head": "linear", "tune": "e2vpt", "seed": 0, "epochs": 2, "batch_size": 12}
    grid = {"base_lr": [5, 0.5], "weight_decay": [0.01, 0]}
    chosen = mpcache.probe(merged, "refitted", **grid, **options, **tiny.OPTIONS)["choices"]
    one = {"lr": chosen["lr"], "weight_decay": chosen["weight_decay"], "val_fraction": 0}
    mpcache.probe("merged/both.csv", "direct", **one, **options, **tiny.OPTIONS)
    assert tiny.same_weights("refitted", "direct")
    assert settings("refitted").items() >= {"optimiser": "sgd", "crop": "none", "flip": False}.items()
    preprocessing = mpcache.info("direct")["backbone"]["preprocessing"]
    assert (preprocessing["resize_mode"], preprocessing["resize"]) == ("squash", 64)


def test_ties_in_accuracy_go_to_the_lower_rate(cache):
    options = {"head": "linear", "optimiser": "adamw", "epochs": 10, "lr": [0.3, 0.1, 0.2], **CPU}
    by_accuracy = mpcache.probe(cache, "run", choose_by="accuracy", **options)
    assert (by_accuracy["metrics"]["val"]["top1"], by_accuracy["choices"]["lr"]) == (1, 0.1)


def test_a_refit_keeps_the_pruning_mask_and_resumes(images):
    options = {"head": "linear", "tune": "vpt-deep", "epochs": 1, "prune_tokens": 0.5, "refit": True}
    result = mpcache.probe(images, "whole", **options, **tiny.OPTIONS)
    [mask] = [values for name, values in tiny.weights("whole").items() if name.endswith("mask")]
    assert mask.tolist() == result["pruning"]["mask"]
    for _ in ("training", "scores", "retraining", "refit"):
        with tiny.stopped_after_a_save():
            mpcache.probe(images, "stopped", **options, **tiny.OPTIONS)
    mpcache.probe(images, "stopped", **options, **tiny.OPTIONS)
    assert tiny.same_weights("whole", "stopped")


def test_a_stopped_refit_is_not_resumed_under_another_mask(images):
    options = {"head": "linear", "tune": "vpt-deep", "epochs": 1, "refit": True, **tiny.OPTIONS}
    for _ in ("training", "scores", "retraining", "refit"):
        with tiny.stopped_after_a_save():
            mpcache.probe(images, "run", prune_tokens=0.5, **options)
    mpcache.probe(images, "run", **options)
    assert all(values.all() for name, values in tiny.weights("run").items() if name.endswith("mask"))


def test_a_refit_of_ridge_keeps_its_width_and_eval_knows_what_it_has_seen(cli, cache, images, monkeypatch):
    monkeypatch.setattr("mpcache.heads.ridge.DUAL_IMAGES", 40)
    monkeypatch.setattr("mpcache.heads.ridge.MOMENTS_FOR_MANY", 10)
    mpcache.probe(cache, "run", head="ridge", refit=True)
    assert tiny.weights("run")["axes"].shape[1] > 4
    for source in (cache, images):
        warnings = cli("eval", "run", source).stderr
        assert "trained on 12 of the 12 val images" in warnings
        assert "test images" not in warnings


def test_a_folder_for_caches_counts_as_a_cache(images, run):
    Path("r.toml").write_text("epochs = 1\n[when.cached]\ntrain_tokens = 5")
    mpcache.probe(images, "run", recipe="r.toml", cache_dir="caches", head="gap", **tiny.OPTIONS)
    assert settings("run")["train_tokens"] == 5
    with pytest.raises(MpcacheError, match="--backbone test_vit"):
        mpcache.extract(images, recipe=run)


def test_the_lars_warning_counts_the_steps_of_a_refit(cache):
    options = {"recipe": "mae-linear", "epochs": 2, "batch_size": 12, **CPU}
    assert "In 6 steps" in mpcache.probe(cache, "search", **options)["warnings"][-1]
    assert "In 8 steps" in mpcache.probe(cache, "refit", refit=True, **options)["warnings"][-1]
