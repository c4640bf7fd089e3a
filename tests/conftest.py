import gc
import json
import logging
import os
import shutil
from functools import cache as cache_results

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import huggingface_hub.constants
import numpy as np
import pytest
import tiny
import torch
from click.testing import CliRunner

import mpcache
import mpcache.specs
from mpcache.api.demo import write_digits
from mpcache.cli.main import main

# pytest gives a handler to each logger that does not propagate, and with one, torch traces every export.
logging.getLogger("torch.__trace").propagate = True
gc.set_threshold(100_000)  # an export makes millions of objects


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and tiny.GPU != "cpu" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(autouse=True, scope="session")
def _notes_in_scratch_folder(tmp_path_factory):
    """Downloads stay where they are. No test can reach the developer's object store."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user_cache")))
        yield


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache_results
def shared_operator_tables():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry, staticmethod(cache_results(ONNXRegistry.from_torchlib))


@pytest.fixture(autouse=True)
def _savings(request, monkeypatch):
    """Tiny jobs would mostly be starting workers, drawing charts and listing ONNX's operators."""
    monkeypatch.setattr("mpcache.data.images.workers.default_workers", lambda accelerated: 0)
    if request.path.parent.name != "report":
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    registry, from_torchlib = shared_operator_tables()
    monkeypatch.setattr(registry, "from_torchlib", from_torchlib)


@pytest.fixture
def shortcuts(monkeypatch):
    """For files with many runs: they get no report."""
    monkeypatch.setattr("mpcache.study.study.report_on", lambda *_: ({}, {}))


@pytest.fixture
def no_pilot(monkeypatch):
    """Images are framed as the checkpoint says."""
    for module in ("extraction.defaults", "study.planning"):
        monkeypatch.setattr(f"mpcache.{module}.runs_pilot", lambda *_: False)


@pytest.fixture
def pillow_resize(monkeypatch):
    """The pixels are exactly those of other libraries, so that they can be oracles to many digits."""
    monkeypatch.setitem(mpcache.specs.CURRENT_DECODING, "fast_resize", False)


@pytest.fixture
def no_export(monkeypatch):
    """`fit` ships the winner's weights in place of its ONNX file."""

    def export(run, path, *_, **__):
        shutil.copy(run.path / "weights.safetensors", path)
        return {"external_data": None, "accuracy": None}

    monkeypatch.setattr("mpcache.study.fit.export_run", export)


@pytest.fixture
def cli():
    """Run a command, check its exit status, and give its result; with --json, the parsed object."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments and result.stdout else result

    return run


@pytest.fixture(params=[".zarr", ".h5"])
def cache_path(request, tmp_path):
    if request.param == ".zarr":
        pytest.importorskip("zarr")
    return tmp_path / f"cache{request.param}"


@pytest.fixture
def flat_images(tmp_path):
    return tiny.class_folders(tmp_path / "flat", 10)


# These are shared between tests, which must not change them.
@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return tiny.split_folders(tmp_path_factory.mktemp("shared") / "colours")


@pytest.fixture(scope="session")
def cache(images):
    mpcache.extract(images, images.with_suffix(tiny.SUFFIX), **tiny.OPTIONS)
    return images.with_suffix(tiny.SUFFIX)


@pytest.fixture(scope="session")
def run(cache):
    mpcache.probe(cache, cache.with_name("run"), epochs=4, device="cpu", precision="fp32")
    return cache.with_name("run")


@pytest.fixture(scope="session")
def model(run):
    mpcache.export_onnx(run, run.with_name("model.onnx"), device="cpu")
    return run.with_name("model.onnx")


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """Hard enough for the tiny backbone that settings matter."""
    root = tmp_path_factory.mktemp("digits") / "digits"
    write_digits(root)
    for path in root.rglob("*.png"):
        if int(path.stem) >= 500:
            path.unlink()
    mpcache.extract(root, root.with_suffix(tiny.SUFFIX), resize_mode="shortest", **tiny.OPTIONS)
    return root.with_suffix(tiny.SUFFIX)


@pytest.fixture(scope="session")
def shuffled_digits(digits):
    """The same, with the test images dealt out among the classes at random."""
    root = shutil.copytree(digits.with_suffix(""), digits.with_name("shuffled"))
    files = sorted((root / "test").rglob("*.png"))
    for file, other in zip(files, np.random.default_rng(0).permutation(files), strict=True):
        file.rename(other.with_name(file.name))
    mpcache.extract(root, shutil.copytree(digits, root.with_suffix(tiny.SUFFIX)), **tiny.OPTIONS)
    return root.with_suffix(tiny.SUFFIX)


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return text_checkpoint(tmp_path_factory, "bert")


@pytest.fixture(scope="session")
def roberta(tmp_path_factory):
    return text_checkpoint(tmp_path_factory, "roberta")


def text_checkpoint(tmp_path_factory, kind):
    from benchmarks import tiny_text  # the GPU check does without transformers

    return tiny_text.checkpoint(tmp_path_factory.mktemp(kind), kind)
