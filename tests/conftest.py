import json
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest
import tiny
import torch
from click.testing import CliRunner

import mpcache
from mpcache.cli.main import main


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
    mpcache.extract(images, images.with_suffix(".zarr"), **tiny.OPTIONS)
    return images.with_suffix(".zarr")


@pytest.fixture(scope="session")
def run(cache):
    mpcache.probe(cache, cache.with_name("run"), epochs=4, device="cpu", precision="fp32")
    return cache.with_name("run")


@pytest.fixture(scope="session")
def model(run):
    mpcache.export_onnx(run, run.with_name("model.onnx"), device="cpu")
    return run.with_name("model.onnx")
