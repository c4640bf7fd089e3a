import argparse
import json

import numpy as np
import pytest
import safetensors.torch
import timm
import tiny
import torch
from PIL import Image

import mpcache
from mpcache import MpcacheError

pytestmark = pytest.mark.usefixtures("shortcuts", "no_pilot")

VIT = {"embed_dim": 32, "depth": 1, "num_heads": 2}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
# Name, constructor arguments, image size, patch tokens.
FAMILIES = {
    "vit-0-prefix": ("vit_tiny_patch16_224", VIT | {"class_token": False, "global_pool": "avg"}, 48, 9),
    "vit-1-prefix": ("vit_tiny_patch16_224", VIT, 48, 9),
    "vit-5-prefix": ("vit_small_patch14_reg4_dinov2", VIT | {"num_classes": 7}, 42, 9),
    "distilled": ("deit_tiny_distilled_patch16_224", VIT, 48, 9),
    "swin": ("swin_tiny_patch4_window7_224", SWIN, 32, 16),
    "convnext": ("convnext_atto", {"dims": [8, 8, 8, 16], "depths": [1, 1, 1, 1]}, 96, 9),
    "resnet": ("test_resnet", {}, 96, 9),
    "eva02": ("eva02_tiny_patch14_224", VIT | {"num_classes": 7}, 42, 9),
    "mobilenetv3": ("mobilenetv3_small_050", {}, 96, 9),
    "mixer": ("mixer_s32_224", {}, 96, 9),
}  # fmt: skip
EXACT = {"dtype": "float32", "precision": "fp32", "device": "cpu", "workers": 0}


def timm_model(name, arguments, side):
    sized = {"img_size": side} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    torch.manual_seed(1)
    model = timm.create_model(name, **arguments, **sized)
    for module in model.modules():  # with their initial statistics, features would fade to nothing
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    torch.nn.init.normal_(list(model.parameters())[-2], std=0.1)  # some classifiers start at zero
    model(torch.randn(8, 3, side, side))
    return model.eval()


def timm_inputs(model, side, files, **changes):
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, side, side)} | changes
    return torch.stack([timm.data.create_transform(**config)(Image.open(file)) for file in files])


def extracted(images, tmp_path, **options):
    mpcache.extract(images, tmp_path / "c.h5", **EXACT, **options)
    summaries = tiny.features(tmp_path / "c.h5", "summary")
    return [images / path for path in summaries], torch.tensor(np.stack(list(summaries.values())))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_models_own_summary_and_exports(family, flat_images, tmp_path, pillow_resize):
    name, arguments, side, tokens = FAMILIES[family]
    model = timm_model(name, arguments, side)
    torch.save(model.state_dict(), "weights.pt")
    options = {"backbone": name, "weights": "weights.pt", "backbone_args": arguments, "img_size": side}
    files, summary = extracted(flat_images, tmp_path, **options)
    stored_tokens = tiny.stock(tmp_path / "c.h5", "tokens")
    with torch.no_grad():
        inputs = timm_inputs(model, side, files)
        last = model.forward_features(inputs)
        if family != "distilled":
            assert tiny.relative_error(model.get_classifier()(summary), model(inputs)) < 1e-5
    if last.ndim == 4:
        last = (last if family == "swin" else last.permute(0, 2, 3, 1)).flatten(1, 2)
    assert tiny.relative_error(stored_tokens, last[:, -tokens:]) < 1e-4

    (tmp_path / "weights.pt").unlink()  # the cache and the run carry their own copy
    mpcache.probe("c.h5", "run", head="gap", with_summary=True, epochs=2, device="cpu")
    check = mpcache.export_onnx("run", device="cpu")
    assert check["max_logit_difference"] < 1e-4
    served, original = (mpcache.predict(path, flat_images, device="cpu") for path in ("run.onnx", "run"))
    assert np.abs(tiny.probabilities(served) - tiny.probabilities(original)).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "arguments", "side", "shape"),
    [
        ("hiera_tiny_224", {"embed_dim": 8, "stages": [1, 1, 1, 1]}, 64, (4, 64)),
        ("coat_lite_tiny", {}, 64, (4, 320)),
    ],
)
def test_models_that_do_not_declare_their_prefix(name, arguments, side, shape, flat_images, tmp_path):
    extracted(flat_images, tmp_path, backbone=name, weights="none", backbone_args=arguments, img_size=side)
    assert tiny.stock(tmp_path / "c.h5", "tokens").shape[1:] == shape


def as_mae(state):
    return {"model": state | {"mask_token": torch.zeros(1, 1, 8), "decoder_embed.weight": torch.zeros(8, 32)}}


def as_moco(state):
    encoder = state | {"head.0.weight": torch.zeros(8, 32)}
    return {
        "args": argparse.Namespace(lr=1),
        "state_dict": {f"module.base_encoder.{key}": value for key, value in encoder.items()}
        | {f"module.momentum_encoder.{key}": value + 1 for key, value in encoder.items()}
        | {"module.predictor.0.weight": torch.zeros(8, 8)},
    }


def as_clip(state):
    names = {
        "patch_embed.proj": "conv1", "blocks.": "transformer.resblocks.", "norm_pre": "ln_pre",
        ".norm": ".ln_", "norm.": "ln_post.", "qkv.": "in_proj_", "attn.proj": "attn.out_proj",
        "fc1": "c_fc", "fc2": "c_proj",
    }  # fmt: skip
    saved = {
        "visual.class_embedding": state.pop("cls_token")[0, 0],
        "visual.positional_embedding": state.pop("pos_embed")[0],
        "visual.proj": torch.zeros(32, 16),
        "token_embedding.weight": torch.zeros(5, 8),
    }
    for key, value in state.items():
        for ours, theirs in names.items():
            key = key.replace(ours, theirs)
        saved[f"visual.{key}"] = value
    return saved


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("vit_base_patch16_224.mae", as_mae),
        ("vit_base_patch16_224", as_moco),
        ("vit_base_patch16_clip_quickgelu_224.openai", as_clip),
    ],
)
def test_published_checkpoint_layouts(name, layout, flat_images, tmp_path):
    model = timm_model(name, VIT | {"num_classes": 0}, 48)
    torch.save(layout(dict(model.state_dict())), "w.pth")
    files, summary = extracted(
        flat_images, tmp_path, backbone=name, weights="w.pth", backbone_args=VIT, img_size=48
    )
    imagenet = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "crop_pct": 0.875}
    with torch.no_grad():
        wanted = model(timm_inputs(model, 48, files, **(imagenet if layout is as_moco else {})))
    assert tiny.relative_error(summary, wanted) < 1e-5


def test_weights_that_do_not_fit_are_named(flat_images, tmp_path):
    state = timm_model("test_vit", {"depth": 1}, 64).state_dict()
    del state["blocks.0.attn.qkv.bias"]
    state |= {"stray.weight": torch.zeros(1), "norm.weight": torch.zeros(3)}
    safetensors.torch.save_file(state, "w.safetensors")
    with pytest.raises(MpcacheError, match=r"blocks\.0\.attn\.qkv\.bias.*stray\.weight.*norm\.weight \[3\]"):
        mpcache.extract(flat_images, "c.h5", **tiny.OPTIONS | {"weights": "w.safetensors"})
    assert not (tmp_path / "c.h5").exists()


def test_weights_for_another_patch_size_are_not_resampled(flat_images):
    safetensors.torch.save_file(timm_model("vit_base_patch32_224", VIT, 64).state_dict(), "w.safetensors")
    with pytest.raises(MpcacheError, match=r"Wrong shape.*patch_embed\.proj\.weight"):
        mpcache.extract(
            flat_images,
            backbone="vit_base_patch16_224",
            weights="w.safetensors",
            backbone_args=VIT,
            img_size=64,
        )


def test_a_pickle_runs_no_code(flat_images, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"state_dict": Payload()}, "w.pt")
    with pytest.raises(MpcacheError, match="not a plain file of tensors"):
        mpcache.extract(flat_images, "c.h5", **tiny.OPTIONS | {"weights": "w.pt"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "resnet188"}, "Did you mean resnet18"),
        ({"backbone": "resnet18.nope"}, "resnet18.a1_in1k"),
        ({"backbone": "vit_huge_patch14_xp_224"}, "--weights none"),
        (tiny.BACKBONE | {"backbone_args": {"deepness": 1}}, "deepness"),
        (tiny.BACKBONE | {"backbone_args": {"checkpoint_path": "x"}}, "use --weights"),
        (tiny.BACKBONE | {"img_size": 8}, "--img-size|img_size"),
    ],
)
def test_mistaken_backbones(options, message, flat_images):
    with pytest.raises(MpcacheError, match=message):
        mpcache.extract(flat_images, "c.h5", **options)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_folder_in_timms_format(is_flat, flat_images, tmp_path):
    model = timm_model("test_resnet", {}, 64)
    (folder := tmp_path / "saved").mkdir()
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    own = {"input_size": [3, 64, 64], "mean": [0.1] * 3}
    config = {"architecture": "test_resnet"} | (own if is_flat else {"pretrained_cfg": own})
    (folder / "config.json").write_text(json.dumps(config))
    files, summary = extracted(flat_images, tmp_path, backbone=folder)
    with torch.no_grad():
        wanted = model(timm_inputs(model, 64, files, mean=(0.1,) * 3))
        assert tiny.relative_error(model.fc(summary), wanted) < 1e-5


@pytest.mark.pretrained
def test_published_timm_weights_are_fetched_again_for_predict(flat_images, tmp_path):
    files, summary = extracted(flat_images, tmp_path, backbone="resnet18", img_size=64)
    model = timm.create_model("resnet18", pretrained=True, num_classes=0).eval()
    with torch.no_grad():
        assert tiny.relative_error(summary, model(timm_inputs(model, 64, files))) < 1e-5
    mpcache.probe("c.h5", "run", head="linear")
    assert not (tmp_path / "run" / "backbone.safetensors").exists()
    assert mpcache.evaluate("run", flat_images)["metrics"]["test"]["top1"] > 0.9

    record = tmp_path / "run" / "run.json"
    record.write_text(record.read_text().replace('"weights_hash": "', '"weights_hash": "0'))
    with pytest.raises(MpcacheError, match="not those that the features came from"):
        mpcache.predict("run", files[0])
