import numpy as np
import pytest
import timm
import tiny
import torch

from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import BackboneConfig


def test_a_checkpoint_in_the_authors_layout_gives_their_logits():
    reference = {name: torch.tensor(v) for name, v in np.load(tiny.reference_file("as_mlp.npz")).items()}
    state = {name.removeprefix("state/"): v for name, v in reference.items() if name.startswith("state/")}
    torch.save({"model": state}, "checkpoint.pth")
    arguments = {"embed_dim": 10, "depths": [1, 1, 2, 1], "num_classes": 4}
    choice = BackboneConfig(
        backbone="as_mlp_tiny", weights="checkpoint.pth", backbone_args=arguments, img_size=64
    )
    model = load_backbone(choice).model
    summary = model.forward_head(model.forward_features(reference["image"]), pre_logits=True)
    logits = summary @ state["head.weight"].T + state["head.bias"]
    torch.testing.assert_close(logits, reference["logits"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("size", "count"), [("tiny", 28_282_696), ("small", 49_594_696), ("base", 87_752_808)]
)
def test_the_published_sizes(size, count):
    with torch.device("meta"):
        assert sum(values.numel() for values in timm.create_model(f"as_mlp_{size}").parameters()) == count
