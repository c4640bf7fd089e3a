"""Called from Python, mpcache depends on none of the caller's settings, and leaves them as they were."""

import json
import random
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image, ImageFile

import mpcache
from mpcache.runtime.host import attributes_set
from mpcache.runtime.torch_state import PRECISION_SWITCHES, _process_defaults


def host_state():
    return {
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "numpy": np.geterr(),
        "modes": (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        ),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "tf32": [torch._C._get_fp32_precision_getter(*switch) for switch in PRECISION_SWITCHES],
        "matmul": torch.get_float32_matmul_precision(),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
    }


@contextmanager
def unusual_host():
    with (
        _process_defaults.__wrapped__(),  # to undo the settings that have no `with` form
        torch.inference_mode(),
        torch.no_grad(),
        torch.autocast("cpu", torch.bfloat16),
        torch.device("meta"),
        np.errstate(all="raise"),
        attributes_set(Image, MAX_IMAGE_PIXELS=100),
        attributes_set(ImageFile, LOAD_TRUNCATED_IMAGES=True),
    ):
        torch.manual_seed(7)
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        yield


def every_job(images, folder):
    cache, run, tuned, model = (Path(folder, name) for name in ("c.h5", "run", "tuned", "m.onnx"))
    yield mpcache.extract(images, cache, **tiny.OPTIONS)["skipped"]
    yield tiny.stock(cache, "tokens").tolist()
    yield mpcache.probe(cache, run, epochs=2, width=32)["calibration"]
    yield mpcache.probe(cache, tuned, tune="lora", head="linear", epochs=1, workers=0, mixup=0.2)[
        "calibration"
    ]
    yield mpcache.compare(cache, Path(folder, "all"), heads="ridge")["best"]["validation_error"]
    yield mpcache.export_onnx(run, model, device="cpu")["max_difference"]
    for classifier in (run, tuned, model):
        yield mpcache.predict(classifier, images / "red")
    yield mpcache.evaluate(run, cache)["metrics"]
    yield mpcache.recall(cache, Path(folder, "recall.html"))["recall"]


def test_an_unusual_host_gets_the_usual_results_and_keeps_its_settings(flat_images, shortcuts):
    cut = tiny.save(tiny.picture(77), flat_images / "red/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-200])
    wanted = list(every_job(flat_images, "usual"))
    with unusual_host():
        before = host_state()
        for found, expected in zip(every_job(flat_images, "unusual"), wanted, strict=True):
            assert found == expected
            assert host_state() == before
        with pytest.raises(mpcache.MpcacheError):
            mpcache.probe("nowhere.zarr")
        assert host_state() == before


def test_importing_changes_nothing_in_pillow():
    script = (
        "import json, warnings; from PIL import Image; limit = Image.MAX_IMAGE_PIXELS\n"
        "import mpcache; mpcache.predict, mpcache.evaluate\n"
        "hidden = [f for f in warnings.filters if f[2] is Image.DecompressionBombWarning]\n"
        "print(json.dumps([Image.MAX_IMAGE_PIXELS == limit, len(hidden)]))"
    )
    assert json.loads(tiny.python("-c", script)) == [True, 0]
