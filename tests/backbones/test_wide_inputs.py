"""Inputs that are not square, from the image file to the exported model."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import mpcache
from mpcache import MpcacheError
from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import BackboneConfig
from mpcache.data.images.loader import fit

pytestmark = pytest.mark.usefixtures("shortcuts")


def wide(family):
    options = tiny.tunable(family)
    return options | {"img_size": (options["img_size"], 4 * options["img_size"])}


@pytest.mark.parametrize("family", ["vit", "eva", "beit", "swin", "convnext", "resnet"])
def test_blocks_and_pooling_follow_the_grid(family):
    """With four times the width, the tokens number a square, and so a square grid would go unnoticed."""
    plain, pooled = (load_backbone(BackboneConfig.build(wide(family) | {"pool": pool})) for pool in (1, 2))
    pixels = torch.randint(256, (2, *plain.spec.preprocessing.shape), generator=torch.manual_seed(0))
    tokens = plain(pixels).tokens
    torch.testing.assert_close(plain.forward_from(plain.block_outputs(pixels, [1])[1], 1).tokens, tokens)
    columns = 2 * round(tokens.shape[1] ** 0.5)
    torch.testing.assert_close(pooled(pixels).tokens[:, 0], tokens[:, [0, 1, columns, columns + 1]].mean(1))


@pytest.mark.parametrize(("mode", "columns"), [("shortest", 80), ("squash", 80), ("longest", 20)])
def test_the_resize_modes(mode, columns):
    options = wide("resnet") | {"img_size": "20x80", "resize_mode": mode, "crop_pct": 1}
    rule = load_backbone(BackboneConfig.build(options)).spec.preprocessing
    pixels = fit(tiny.picture(0, size=(50, 50)), rule)
    assert pixels.shape == (20, 80, 3)
    assert (pixels != rule.mean_colour).any(axis=(0, 2)).sum() == columns


def test_from_extraction_to_a_server(images, cli):
    cli(
        "extract",
        images,
        "-o",
        "c.h5",
        *tiny.FLAGS,
        "--img-size",
        "32x96",
        "--backbone-args",
        '{"depth": 2}',
        "--blocks",
        1,
        "--views",
        1,
    )
    assert mpcache.extract(images, "c.h5", img_size=(32, 96))["extracted"] == 0
    with pytest.raises(MpcacheError, match="other settings"):
        mpcache.extract(images, "c.h5", img_size="96x32")
    mpcache.probe("c.h5", "live", tune="lora", head="linear", crop="paper", epochs=1)
    mpcache.probe("c.h5", "run", blocks=[1, 2], epochs=2)
    mpcache.export_onnx("run", device="cpu")
    files = [tiny.save(tiny.picture(0, size=size), Path(f"{size[0]}.png")) for size in [(301, 50), (70, 90)]]
    server = tiny.documented_server("run.onnx")
    assert server.pixels(files[0]).shape == (32, 96, 3)
    served = [list(row.values()) for row in server(files)]
    np.testing.assert_allclose(served, tiny.probabilities(mpcache.predict("run", files)), atol=1e-4)
    assert "128x384" in cli("extract", images, "--img-size", "12x", status=1).stderr
