"""Each tuning on each family of backbone."""

import os
from pathlib import Path

import numpy as np
import pytest
import timm
import tiny
import torch
import torchvision
from timm.models import register_model

import mpcache
from mpcache import MpcacheError
from mpcache.backbones.loading import load_backbone
from mpcache.config.inputs import BackboneConfig
from mpcache.heads import HEADS
from mpcache.runs.restoring import restore_features
from mpcache.runs.run import Run
from mpcache.specs import FeatureShape
from mpcache.training import trainer, tuned_network
from mpcache.training.network import parameter_count
from mpcache.training.optimiser import Optimiser
from mpcache.tuning import TUNINGS
from mpcache.tuning.tuned import Tuned, tuning_named
from mpcache.tuning.tuning import Start

pytestmark = pytest.mark.usefixtures("shortcuts")

ANYWHERE = ["bias", "partial", "sidetune", "full"]
BESIDE_AN_MLP = ["psrp", "ssf", "adaptformer", "adapter", *ANYWHERE]
SUPPORTED = {
    "vit": tiny.IMAGE_TUNINGS,
    "swin": tiny.IMAGE_TUNINGS,
    **{family: ["lora", *BESIDE_AN_MLP] for family in ("eva", "eva-joined", "beit")},
    "convnext": BESIDE_AN_MLP,
    "as-mlp": BESIDE_AN_MLP,
    "resnet": ["ssf", *ANYWHERE],
}
PAIRS = [
    (family, tuning)
    for family, tunings in SUPPORTED.items()
    for tuning in tunings
    if tuning not in ANYWHERE or not family.startswith(("eva", "beit"))
]
# An export takes seconds. These cover each module that a tuning adds, in each layout that it has. The other
# pairs share their graphs: bias, partial and full add nothing, and lora is folded away.
EXPORTED = {
    *(("vit", name) for name in ("psrp", "ssf", "adapter", "vpt-shallow", "e2vpt", "sidetune")),
    *(("swin", "e2vpt"), ("convnext", "adaptformer"), ("as-mlp", "psrp"), ("resnet", "ssf")),
    *(("eva", "lora"), ("beit", "adaptformer")),
}
VIT_B, LINEAR_HEAD = "vit_base_patch16_224", 769_000


class AlexNetTrunk(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = torchvision.models.alexnet().features

    def get_classifier(self):
        return torch.nn.Identity()

    def forward_features(self, pixels):
        return self.features(pixels)

    def forward_head(self, maps, pre_logits):
        return maps.flatten(1)


default_cfgs = timm.models.generate_default_cfgs({"alexnet_trunk": {}})


@register_model
def alexnet_trunk(**_):
    model = AlexNetTrunk()
    model.pretrained_cfg = default_cfgs["alexnet_trunk"].default.to_dict()
    return model


def tiny_backbone(family):
    name, arguments, side = tiny.TUNABLE[family]
    return load_backbone(
        BackboneConfig(backbone=name, weights="none", backbone_args=arguments, img_size=side)
    )


def added_parameters(architecture, tuning, **options):
    backbone = tiny_backbone("as-mlp")
    backbone.spec = load_backbone(BackboneConfig(backbone="test_resnet", weights="none", img_size=224)).spec
    with torch.device("cpu" if tuning == "sidetune" else "meta"):
        backbone.model = timm.create_model(architecture).requires_grad_(False)
        return parameter_count(Tuned(backbone, tuning_named(tuning, options), Start.STORED))


@pytest.mark.parametrize(
    ("tuning", "options", "count"),
    [
        ("psrp", {"rank": 4}, 879_592),
        ("psrp", {}, 1_211_368),
        ("psrp", {"rank": 64}, 2_538_472),
        ("full", {}, 86_567_656),
        ("vpt-shallow", {"prompts": 200}, 922_600),
        ("vpt-deep", {"prompts": 50}, 1_229_800),
        ("e2vpt", {}, 907_240),
        ("adaptformer", {}, 1_073_320),
        ("ssf", {}, 974_824),
        ("adapter", {}, 2_548_840),
        ("adapter", {"rank": 12}, 999_544),
        ("adapter", {"rank": 3}, 833_548),
        ("bias", {}, 871_912),
        ("partial", {}, 7_858_408),
        ("lora", {}, 12 * 4 * 8 * 768 + LINEAR_HEAD),
        ("sidetune", {"side_backbone": "alexnet_trunk"}, 10_316_585),
    ],
)
def test_counts_on_vit_base_with_a_linear_head(tuning, options, count):
    assert added_parameters(VIT_B, tuning, **options) + LINEAR_HEAD == count


def test_the_count_of_mp_plus():
    head = HEADS["mp"](FeatureShape(summary_width=768, tokens=196, token_width=768), 1000)
    assert added_parameters(VIT_B, "psrp") + parameter_count(head) == 4_489_514


@pytest.mark.parametrize(
    ("architecture", "tuning", "count"),
    [
        ("swin_base_patch4_window7_224", "psrp", 577_536),
        ("as_mlp_base", "psrp", 577_536),
        ("convnext_base", "psrp", 866_304),
        ("swin_base_patch4_window7_224", "e2vpt", 12_032 * 15),
        ("vit_base_patch16_clip_224", "psrp", 442_368),
        ("vit_base_patch16_224.mae", "psrp", 442_368),
    ],
)
def test_counts_on_other_backbones(architecture, tuning, count):
    assert added_parameters(architecture, tuning) == count


@pytest.mark.parametrize(("family", "tuning"), PAIRS)
def test_each_pair_trains_only_its_own_and_reloads_and_exports(family, tuning, images, monkeypatch):
    seen, reached = {}, set()
    dry_run, update, record = tuned_network.dry_run, Optimiser.update, trainer.make_run

    def noting_the_start(network, *arguments):
        seen["start"] = {name: values.clone() for name, values in network.state_dict().items()}
        return dry_run(network, *arguments)

    def noting_gradients(optimiser):
        reached.update(name for name, values in optimiser.parameters.items() if values.grad.any())
        update(optimiser)

    def noting_the_end(fitted, *arguments):
        seen["network"] = fitted.model
        return record(fitted, *arguments)

    monkeypatch.setattr(tuned_network, "dry_run", noting_the_start)
    monkeypatch.setattr(Optimiser, "update", noting_gradients)
    monkeypatch.setattr(trainer, "make_run", noting_the_end)
    options = tiny.tunable(family) | ({"side_backbone": "test_resnet"} if tuning == "sidetune" else {})
    mpcache.probe(images, "run", tune=tuning, width=16, groups=2, epochs=1, batch_size=6, lr=3e-3, **options)

    network, run = seen["network"], Run.load(Path("run"))
    trained = {name for name, values in network.named_parameters() if values.requires_grad}
    assert reached == trained
    assert not run.unreached
    changed = {n for n, values in network.state_dict().items() if not torch.equal(values, seen["start"][n])}
    is_shared = tuning.startswith(("vpt", "e2vpt"))  # each block lists the visual prompts again
    assert {name for name in changed if not (is_shared and "prompts.tokens" in name)} <= trained <= changed
    stored = {name for name in run.weights if not name.endswith(("mask", "tracked", "_mean", "_var"))}
    assert len(stored) == len(trained)

    models = ["run"]
    if (family, tuning) in EXPORTED or os.environ.get("MPCACHE_ALL_EXPORTS"):
        models.append(mpcache.export_onnx("run", device="cpu")["model"])
    with torch.no_grad():
        wanted = network(torch.tensor(tiny.crops("run"))) * run.serving.scale[0]
    for model in models:  # far closer than two images' logits are to each other
        np.testing.assert_allclose(
            tiny.served(model, tiny.crops("run")), wanted, atol=wanted.std(0).min() / 100
        )
    if tuning in ("ssf", "lora"):
        folded, plain = restore_features(run).state_dict(), tiny_backbone(family).state_dict()
        joined = ("qkv.weight", "_proj.weight") if family == "eva" else ()
        assert all(name.endswith(("bias", *joined)) for name in folded.keys() ^ plain.keys())


@pytest.mark.parametrize(
    ("family", "tuning"),
    [pair for pair in PAIRS if pair[1] in ("psrp", "ssf", "adaptformer", "adapter", "lora")],
)
def test_those_that_start_at_zero_equal_the_frozen_model(family, tuning):
    backbone, side = tiny_backbone(family), tiny.TUNABLE[family][2]
    pixels = torch.randint(256, (3, side, side, 3), dtype=torch.uint8)
    for name, values in backbone.named_parameters():
        if name.endswith(("q_bias", "v_bias", "q_proj.bias", "v_proj.bias")):  # these are about to be joined
            values.normal_()
    wanted = backbone(pixels)
    start = Start.NEUTRAL if tuning in ("psrp", "ssf") else Start.FRESH
    torch.testing.assert_close(Tuned(backbone, tuning_named(tuning, {}), start)(pixels), wanted)


@pytest.mark.parametrize("family", ["vit", "convnext"])
def test_psrp_follows_its_formula(family):
    torch.manual_seed(0)
    plain, tuned = tiny_backbone(family).model, tiny_backbone(family)
    Tuned(tuned, tuning_named("psrp", {}), Start.FRESH)
    path = "blocks.0" if family == "vit" else "stages.0.blocks.0"
    old, new = plain.get_submodule(path), tuned.model.get_submodule(path)
    down, scale, shift = (
        torch.nn.init.normal_(m.weight) for m in (new.mlp.down, new.mlp.scale, new.mlp.shift)
    )

    def recalibrated(u, f):
        z = (u @ down.T).relu()
        return (1 + z @ scale.T) * f + z @ shift.T

    if family == "vit":
        x = torch.randn(2, 5, 16)
        u = x + old.ls1(old.attn(old.norm1(x)))
        wanted = u + old.ls2(recalibrated(u, old.mlp(old.norm2(u))))
    else:
        x = torch.randn(2, 8, 4, 4)
        f = old.mlp(old.norm(old.conv_dw(x))).movedim(1, 3)
        wanted = x + (old.gamma * recalibrated(f, f)).movedim(3, 1)
    torch.testing.assert_close(new(x), wanted, atol=1e-4, rtol=1e-4)


def test_no_backward_pass_runs_below_the_lowest_trained_block():
    backbone = tiny_backbone("vit")
    tuned, in_graph = Tuned(backbone, tuning_named("partial", {}), Start.FRESH), []
    for block in backbone.model.blocks:
        block.register_forward_hook(lambda module, inputs, output: in_graph.append(output.requires_grad))
    tuned.train()(torch.zeros(1, 28, 28, 3))
    assert in_graph == [False, True]


@pytest.mark.parametrize("family", ["eva", "beit", "convnext", "as-mlp", "resnet"])
def test_other_pairs_are_refused_with_those_that_work(family, images, tmp_path):
    listed = ", ".join(name for name in TUNINGS if name in SUPPORTED[family])
    for tuning in TUNINGS.keys() - set(SUPPORTED[family]):
        with pytest.raises(MpcacheError, match=f"supports: {listed}"):
            mpcache.probe(images, tune=tuning, **tiny.tunable(family))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["vit_tiny_r_s16_p8_224", "vit_dwee_patch16_reg1_gap_256"])
def test_a_vit_with_another_stem_or_attention_is_refused(name, images):
    with pytest.raises(MpcacheError, match="supports: bias, partial, sidetune, full"):
        mpcache.probe(images, tune="ssf", backbone=name, weights="none", backbone_args={"depth": 1})
