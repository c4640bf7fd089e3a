"""Live training: the step up from a cache, its options, and what happens when it is cut short."""

import copy
import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from forks import Fork

import mpcache
from mpcache import MpcacheError
from mpcache.config.training import AugmentationConfig
from mpcache.features import Batch
from mpcache.training import dry_run
from mpcache.training.live_split import BatchAugmenter
from mpcache.training.loop import Step
from mpcache.training.optimiser import Optimiser

pytestmark = pytest.mark.usefixtures("shortcuts")

SMALL_MP = {"width": 16, "groups": 2, "batch_size": 12}
LIVE = tiny.tunable("vit") | SMALL_MP | {"head": "mp+", "epochs": 1}
EXACT = {"device": "cpu", "precision": "fp32"}
EVERYTHING = {
    **{"crop": "paper", "randaugment": True, "mixup": 0.8, "cutmix": 1.0, "erasing": 0.5},
    **{"drop_path": 0.3, "ema": 0.9, "accumulate": 2, "grad_checkpointing": True},
}


def distance(one, other):
    one, other = (np.concatenate([v.ravel() for v in tiny.weights(run).values()]) for run in (one, other))
    return tiny.relative_error(one, other)


@pytest.fixture(scope="module")
def plain(images, tmp_path_factory):
    return mpcache.probe(images, tmp_path_factory.mktemp("live") / "run", **LIVE)["run"]


def test_mp_plus_on_a_cache_explains_itself_and_equals_training_on_the_images(cache, images, cli):
    result = cli("probe", cache, "--head", "mp+", "--epochs", 2, "--device", "cpu", "--precision", "fp32")
    assert "it cannot use the cached ones" in result.stderr
    assert result.stderr.index("Estimated time") < result.stderr.index("Epoch 1 of 2")
    assert "for mp on the cache" in result.stdout
    described = mpcache.info("colours-mp+")
    assert (described["mode"], described["tuning"]) == ("live", "psrp")
    mpcache.probe(images, "direct", tune="psrp", epochs=2, **tiny.OPTIONS)
    assert tiny.same_weights("colours-mp+", "direct")
    assert mpcache.evaluate("direct", cache)["metrics"] == described["metrics"]
    assert "--head-only" in cli("export-onnx", "direct", "--head-only", status=1).stderr


def test_moved_edited_and_missing_images_are_named(flat_images):
    mpcache.extract(flat_images, "c.h5", **tiny.OPTIONS)
    moved, options = flat_images.rename("moved"), SMALL_MP | {"head": "mp+", "epochs": 1}
    with pytest.raises(MpcacheError, match="--root"):
        mpcache.probe("c.h5", **options)
    assert mpcache.probe("c.h5", root=moved, **options)["mode"] == "live"
    (moved / "blue/0001.png").unlink()
    tiny.save(tiny.picture(999), moved / "blue/0002.png")
    with pytest.raises(MpcacheError, match=r"Missing or unreadable: blue/0001\.png\. Edited: blue/0002\.png"):
        mpcache.probe("c.h5", "other", root=moved, **options)


def test_a_warm_start_begins_as_the_run_that_it_continues(cache, run, images):
    mpcache.probe(cache, "start", head="mp+", init=run, epochs=0, **EXACT)
    found, wanted = (tiny.probabilities(mpcache.predict(model, images)) for model in ("start", run))
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    mpcache.probe(cache, "later", head="mp+", init="start", epochs=1, **EXACT)
    assert 0 < distance("later", "start") < 0.1
    with pytest.raises(MpcacheError, match="cannot continue"):
        mpcache.probe(images, "other", head="mp+", init=run, **tiny.tunable("vit"))


@pytest.mark.parametrize("head", ["linear", "knn", "ridge", "mp"])
def test_a_head_on_plain_images_trains_as_on_their_cache(head, images):
    mpcache.extract(images, "c.h5", dtype="float32", **tiny.OPTIONS)
    options = {"head": head, "epochs": 1, "batch_size": 36} if head == "mp" else {"head": head}
    mpcache.probe("c.h5", "cached", **options, **EXACT)
    assert mpcache.probe(images, "live", crop="none", flip=False, **options, **tiny.OPTIONS)["mode"] == "live"
    found, wanted = (tiny.probabilities(mpcache.predict(model, images)) for model in ("live", "cached"))
    np.testing.assert_allclose(found, wanted, atol=2e-3)


@pytest.mark.parametrize("head", ["linear", "attentive", "mlp", "gap", "mhc3", "gcp", "bcnn", "isqrt-cov"])
def test_each_trainable_head_takes_a_tuning(head, images):
    options = tiny.tunable("vit") | {"precision": "bf16"}
    result = mpcache.probe(images, "run", head=head, tune="ssf", epochs=2, batch_size=12, **options)
    mpcache.probe(images, "still", head=head, tune="ssf", epochs=1, lr=1e-20, **options)
    trained, still = tiny.weights("run"), tiny.weights("still")
    assert not [name for name in trained if np.array_equal(trained[name], still[name])]
    assert mpcache.evaluate("run", images)["metrics"] == result["metrics"]


@pytest.mark.parametrize("option", [*EVERYTHING.items(), ("flip", True), ("crop", "none"), ("head_lr", 0.1)])
def test_options_change_the_result_unless_they_only_save_memory(option, images, plain):
    mpcache.probe(images, "run", **LIVE | dict([option]))
    assert (distance("run", plain) < 1e-5) == (option[0] in ("accumulate", "grad_checkpointing"))


@pytest.fixture
def updates(monkeypatch):
    """A copy of the optimiser after each step."""
    copies, update = [], Optimiser.update
    monkeypatch.setattr(Optimiser, "update", lambda self: update(self) or copies.append(copy.deepcopy(self)))
    return copies


def test_float16_scales_its_loss_and_trains_like_float32(images, plain, updates):
    mpcache.probe(images, "run", **LIVE | {"precision": "fp16"})
    assert updates[-1].loss_scale > 1000
    assert 0 < distance("run", plain) < 0.02


def test_ema_keeps_the_running_average(images, updates):
    mpcache.probe(images, "run", ema=0.2, **LIVE)
    average = 0  # classifiers start at zero
    for step, optimiser in enumerate(updates, 1):
        decay = min(0.2, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * optimiser.parameters["head.first_order.weight"].detach()
    np.testing.assert_allclose(tiny.weights("run")["first_order.weight"], average, atol=1e-7)


@pytest.mark.parametrize("mixing", ["mixup", "cutmix"])
def test_targets_are_mixed_as_the_pixels_are(mixing):
    labels = torch.tensor([0, 0, 1, 1])
    images = labels.to(torch.uint8).view(4, 1, 1, 1).expand(4, 32, 32, 3)
    augmenter = BatchAugmenter(AugmentationConfig(**{mixing: 5.0}), None, lambda t: torch.eye(2)[t])
    pixels, targets = augmenter(Batch(images, labels), [0])
    assert 0.05 < targets[0, 1] < 0.95
    torch.testing.assert_close(targets[:, 1], pixels.mean((1, 2, 3)))


def test_swin_drops_no_path_unless_asked(images):
    for name, rate in (("none", None), ("hardly", 1e-9)):
        mpcache.probe(images, name, tune="bias", epochs=1, drop_path=rate, **SMALL_MP, **tiny.tunable("swin"))
    assert distance("none", "hardly") < 1e-6


def test_a_stopped_run_resumes_to_the_same_weights(images, tmp_path):
    options = LIVE | EVERYTHING | {"epochs": 3}
    mpcache.probe(images, "whole", **options | {"workers": 2})  # they change no view
    for _ in range(2):
        with tiny.stopped_after_a_save():
            mpcache.probe(images, "resumed", **options)
    with pytest.raises(MpcacheError, match="other settings: its seed"):
        mpcache.probe(images, "resumed", seed=1, **options)
    with pytest.raises(MpcacheError, match="other images"):
        mpcache.probe(images / "train", "resumed", **options)
    with pytest.raises(MpcacheError, match="is unfinished"):
        mpcache.info("resumed")
    mpcache.probe(images, "resumed", **options)
    assert tiny.same_weights("whole", "resumed")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]


def test_a_killed_process_resumes_to_the_same_weights(images, cli):
    command = ["probe", str(images), *tiny.FLAGS, "--head", "mlp", "--tune", "e2vpt", "--epochs", "12"]
    process = Fork("-m", "mpcache", *command, "-o", "killed")
    while not Path("killed.unfinished/training.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert "Resuming after epoch" in cli(*command, "-o", "killed").stderr
    cli(*command, "-o", "whole")
    assert tiny.same_weights("whole", "killed")


def test_test_labels_change_no_weight(images, plain):
    root = shutil.copytree(images, Path("data"))
    (root / "test/red").rename(root / "test/x"), (root / "test/blue").rename(root / "test/red")
    (root / "test/x").rename(root / "test/blue")
    mpcache.probe(root, "run", **LIVE)
    assert tiny.same_weights("run", plain)


def test_divergence_and_exhausted_memory_get_a_remedy(images, tmp_path, monkeypatch):
    with pytest.raises(MpcacheError, match=r"not finite in epoch 1\. Use a lower --lr"):
        mpcache.probe(images, lr=1e30, **LIVE)
    monkeypatch.setattr(Step, "__call__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(MpcacheError, match=r"Out of memory on cpu\. Use --accumulate"):
        mpcache.probe(images, **LIVE)
    monkeypatch.setattr(dry_run, "free_host_memory", lambda: 1000)
    with pytest.raises(MpcacheError, match="A step of 12 images needs about"):
        mpcache.probe(images, **LIVE)
    assert not list(tmp_path.iterdir())


@pytest.mark.pretrained
def test_a_run_on_published_weights_stores_only_its_own_and_checks_theirs(images, tmp_path):
    result = mpcache.probe(images, "run", head="linear", tune="lora", img_size=28, epochs=1, **EXACT)
    assert sum(values.size for values in tiny.weights("run").values()) == result["trainable_parameters"]
    assert not (tmp_path / "run/backbone.safetensors").exists()
    assert mpcache.evaluate("run", images)["metrics"] == result["metrics"]
    record = json.loads((tmp_path / "run/run.json").read_text())
    record["backbone"]["weights_hash"] = "0" * 64
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    with pytest.raises(MpcacheError, match="not those that the features came from"):
        mpcache.predict("run", images)
