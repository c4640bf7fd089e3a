"""A model's weights are found in a checkpoint however a training library has wrapped them."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from mpcache import MpcacheError
from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import BackboneConfig


class Settings(dict):
    """Like Lightning's hyperparameters."""


@pytest.fixture
def state():
    torch.manual_seed(1)
    return timm.create_model("test_resnet").state_dict()


def under(prefix, state, change=0):
    return {prefix + key: value + change for key, value in state.items()}


def loaded(content, name="w.pth", backbone="test_resnet", **options):
    (torch.save if name.endswith(".pth") else safetensors.torch.save_file)(content, name)
    return load_backbone(BackboneConfig(backbone=backbone, weights=name, **options))


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize("prefix", ["model.", "module._orig_mod.net.", "net.module.encoder.0."])
def test_any_prefix(prefix, name, state):
    backbone = loaded(under(prefix, state) | {"criterion.weight": torch.ones(3)}, name)
    assert torch.equal(backbone.model.conv1[0].weight, state["conv1.0.weight"])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: {"state_dict": under("model.", s), "hyper_parameters": Settings(data=Path("x"))},
        lambda s: {
            "model": s,
            "best": np.mean([0.5]),
            "losses": np.ones(3),
            "args": argparse.Namespace(lr=1),
        },
        lambda s: {"anything": [{"net": s}], "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        lambda s: {key.replace("layer1.", "layer1._orig_mod."): value for key, value in s.items()},
        lambda s: {"student": under("module.backbone.", s, 1), "teacher": under("backbone.", s)},
        lambda s: under("module.", s) | {"n_averaged": torch.ones(())},
        lambda s: {"state_dict": s, "state_dict_ema": under("", s, 1)},
    ],
)
def test_any_nesting_gives_the_plain_files_weights(wrap, state):
    assert loaded(wrap(state)).spec.weights_hash == loaded(state).spec.weights_hash


def test_the_children_of_a_model_in_a_sequence(state):
    model = timm.create_model("test_resnet")
    sequence = torch.nn.Sequential(*list(model.children())[:-1])
    backbone = loaded(under("backbone.", sequence.state_dict()))
    assert torch.equal(backbone.model.conv1[0].weight, model.conv1[0].weight)


def test_it_says_which_of_several_it_took(state, caplog):
    loaded(under("student.", state, 1) | under("teacher.", state), "w.safetensors")
    assert "Taking teacher, and not student" in caplog.text


def test_a_deeper_model_does_not_fit():
    state = timm.create_model("test_vit", depth=2).state_dict()
    with pytest.raises(MpcacheError, match=r"Unexpected: blocks\.1\."):
        loaded({"state_dict": under("model.", state)}, backbone="test_vit", backbone_args={"depth": 1})
