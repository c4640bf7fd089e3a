"""The CUDA paths against the CPU's. `make gpu` runs these."""

import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch

import mpcache
from mpcache.training import loop

pytestmark = pytest.mark.cuda
needs_a_real_gpu = pytest.mark.skipif(tiny.GPU == "cpu", reason="cannot be rehearsed on the CPU")


def projection(run):
    return safetensors.numpy.load_file(f"{run}/weights.safetensors")["projection.weight"]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 1e-2), ("bf16", 3e-2)])
def test_extraction(precision, tolerance, images, cache, cache_path):
    options = {"device": tiny.GPU, "precision": precision, "workers": 2, "batch_size": 4}
    mpcache.extract(images, cache_path, **tiny.OPTIONS | options)
    assert tiny.relative_error(tiny.stock(cache_path, "tokens"), tiny.stock(cache, "tokens")) < tolerance


@pytest.mark.parametrize("max_memory", [None, 5e-5])
def test_probing_learns_and_repeats(max_memory, cache):
    options = {"device": tiny.GPU, "epochs": 8, "batch_size": 8, "train_tokens": 8, "max_memory": max_memory}
    for name in ("a", "b"):
        assert mpcache.probe(cache, name, lr=[1e-3, 3e-3], **options)["metrics"]["test"]["top1"] == 1
    assert np.array_equal(projection("a"), projection("b"))


def test_the_graph_trains_like_plain_steps_and_like_the_cpu(cache, monkeypatch):
    options = {"epochs": 4, "batch_size": 8, "precision": "fp32", "mix": False}
    mpcache.probe(cache, "cpu", device="cpu", **options)
    mpcache.probe(cache, "graph", device=tiny.GPU, **options)
    monkeypatch.setattr(loop, "GraphedStep", loop.Step)
    mpcache.probe(cache, "plain", device=tiny.GPU, **options)
    assert tiny.relative_error(projection("graph"), projection("plain")) < 1e-4
    assert tiny.relative_error(projection("graph"), projection("cpu")) < 2e-2


@needs_a_real_gpu
def test_nothing_waits_for_the_host_inside_an_epoch(cache, monkeypatch):
    from mpcache.training.cached_split import CachedSplit

    shuffled, epochs = CachedSplit.shuffled, []

    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("error" if epochs else "default")  # the first epoch captures the graph
        epochs.append(True)
        try:
            yield from shuffled(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(CachedSplit, "shuffled", watched)
    mpcache.probe(cache, device=tiny.GPU, epochs=3, batch_size=4, train_tokens=8)
    assert len(epochs) == 3


@needs_a_real_gpu
@pytest.mark.parametrize("fp16", [False, True])
def test_the_export_runs_on_the_cuda_provider(fp16, run, images):
    runtime = pytest.importorskip("mpcache.export.runtime")
    if runtime.CUDA not in runtime.listed_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    assert (
        mpcache.export_onnx(run, "m.onnx", fp16=fp16, device=tiny.GPU)["provider"] == "CUDAExecutionProvider"
    )
    wanted = tiny.probabilities(mpcache.predict(run, images, device="cpu"))
    for classifier in ("m.onnx", run):
        found = tiny.probabilities(mpcache.predict(classifier, images, device=tiny.GPU))
        np.testing.assert_allclose(found, wanted, atol=2e-2 if fp16 else 1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_all_gpus(tmp_path):
    root = tiny.class_folders(tmp_path / "data", 200)
    tiny.python("-m", "mpcache", "extract", root, "-o", "c.h5", *tiny.FLAGS, "--device", "cuda:all")
    tiny.python("-m", "mpcache", "probe", "c.h5", "-o", "run", "--epochs", 2, "--device", "cuda:all")
    assert mpcache.info("run")["settings"]["ranks"] == torch.cuda.device_count()
    assert mpcache.info("run")["metrics"]["val"]["top1"] == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("family", "tuning"), [("vit", "psrp"), ("vit", "e2vpt"), ("swin", "e2vpt"), ("resnet", "full")]
)
def test_live_training_learns_resumes_and_serves_on_the_cpu(family, tuning, precision, images, caplog):
    caplog.set_level("INFO", "mpcache")
    options = tiny.tunable(family) | {"device": tiny.GPU, "precision": precision, "workers": 2}
    options |= {"tune": tuning, "epochs": 6, "batch_size": 12, "lr": 3e-3, "mixup": 0.2, "erasing": 0.2}
    options |= {"prune_tokens": 0.5} if tuning == "e2vpt" else {}
    with tiny.stopped_after_a_save():
        mpcache.probe(images, "run", **options)
    assert mpcache.probe(images, "run", **options)["metrics"]["test"]["top1"] > 0.8
    assert "Resuming after epoch 1" in caplog.text
    on_gpu, on_cpu = (tiny.probabilities(mpcache.predict("run", images, device=d)) for d in (tiny.GPU, "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)


def test_every_head_scores_as_on_the_cpu(digits):
    on_gpu, on_cpu = (
        mpcache.compare(digits, name, heads="all", precision="fp32", device=device)["results"]
        for name, device in {"gpu": tiny.GPU, "cpu": "cpu"}.items()
    )
    for found, wanted in zip(on_gpu, on_cpu, strict=True):
        assert found["metrics"]["test"]["top1"] == pytest.approx(wanted["metrics"]["test"]["top1"], abs=0.08)


def test_attention_trains_when_only_its_mask_takes_a_gradient(images):
    options = tiny.tunable("vit") | {
        "device": tiny.GPU,
        "backbone_args": {"embed_dim": 64, "depth": 1, "num_heads": 2},
    }
    mpcache.probe(
        images, "run", tune="e2vpt", prompts=0, kv_strategy="B", epochs=12, batch_size=12, **options
    )
    first, *_, last = (entry["loss"] for entry in mpcache.info("run")["history"])
    assert last < first


def test_a_streamed_search_of_many_rates_equals_each_rate_alone(cache):
    """With more candidates than PyTorch's pool has streams, one of them could capture the copies."""
    options = {
        "device": tiny.GPU,
        "epochs": 2,
        "batch_size": 4,
        "max_memory": 5e-5,
        "mix": False,
        "width": 32,
    }
    chosen = mpcache.probe(cache, "many", lr=np.linspace(1e-4, 3e-3, 34), **options)["choices"]["lr"]
    mpcache.probe(cache, "one", lr=chosen, **options)
    assert tiny.relative_error(projection("many"), projection("one")) < 1e-4
