"""The transformers library is the oracle, from the image file on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import mpcache
from mpcache.cache.reader import Cache
from mpcache.data.images.loader import Loader, Request

pytestmark = pytest.mark.usefixtures("no_pilot", "pillow_resize")
SMALL = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 8,
    "image_size": 64,
}
CROPPING = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}


@pytest.fixture
def photos(tmp_path):
    china, flower = (Image.fromarray(photo) for photo in load_sample_images().images)
    tiny.save(china.crop((0, 0, 501, 427)), tmp_path / "photos/a/wide.jpg")
    tiny.save(flower.crop((200, 0, 507, 420)), tmp_path / "photos/b/tall.jpg")
    return tmp_path / "photos"


def assert_equal_to_transformers(name, photos, tmp_path, prefix=1):
    mpcache.extract(photos, "c.zarr", backbone=name, dtype="float32", precision="fp32", device="cpu")
    tokens, summaries = (tiny.features(tmp_path / "c.zarr", array) for array in ("tokens", "summary"))
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    inputs = processor([Image.open(photos / path) for path in tokens], return_tensors="pt")
    with torch.no_grad():
        wanted = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    assert tiny.relative_error(np.stack(list(tokens.values())), wanted[:, prefix:]) < 1e-4
    assert tiny.relative_error(np.stack(list(summaries.values())), wanted[:, 0]) < 1e-4


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224-in21k"])
def test_published_checkpoints(name, photos, tmp_path):
    assert_equal_to_transformers(name, photos, tmp_path)


@pytest.mark.parametrize(
    ("model_class", "settings", "prefix"),
    [
        ("ViTForImageClassification", {"intermediate_size": 100}, 1),
        ("Dinov2Model", {}, 1),
        ("Dinov2ForImageClassification", {"use_swiglu_ffn": True}, 1),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 4}, 5),
    ],
)
@pytest.mark.parametrize("has_first_names", [True, False])
def test_saved_folders(model_class, settings, prefix, has_first_names, photos, tmp_path):
    torch.manual_seed(0)
    model_type = getattr(transformers, model_class)
    model = model_type(model_type.config_class(**SMALL, **settings))
    for parameter in model.parameters():  # so that no tensor can be swapped for another unnoticed
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(
        "saved", max_shard_size="100KB" if prefix == 5 else "1GB", save_original_format=has_first_names
    )
    if model_class.startswith("ViT"):
        transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained("saved")
    else:
        transformers.BitImageProcessor(**CROPPING).save_pretrained("saved")
    assert_equal_to_transformers("saved", photos, tmp_path, prefix)


VISION = SMALL | {"intermediate_size": 64, "image_size": 32}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
BOTH = {"vision_config": VISION, "text_config": TEXT}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SQUARE, SHORTEST = {"size": {"height": 32, "width": 32}}, {"size": {"shortest_edge": 32}}
# The model's class and settings, its image processor's, and its number of class and register tokens.
OTHERS = {
    "clip": ("CLIPModel", BOTH, "CLIP", CROPPING, 1),
    "clip-vision": ("CLIPVisionModelWithProjection", VISION, "CLIP", CROPPING, 1),
    "siglip": ("SiglipModel", BOTH, "Siglip", SQUARE, 0),
    "dinov3": ("DINOv3ViTModel", VISION | {"num_register_tokens": 4}, "DINOv3ViT", SQUARE, 5),
    "resnet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8}, "ConvNext", SHORTEST, 0),
    "convnext": ("ConvNextForImageClassification", STAGES | {"num_stages": 2}, "ConvNext", SHORTEST, 0),
    "swin": (
        "SwinForImageClassification",
        {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4, "image_size": 32},
        "ViT",
        SQUARE,
        0,
    ),
    "deit": ("DeiTForImageClassification", VISION, "ViT", SQUARE, 2),
}


def save_other(name):
    model_class, settings, processor, sizes, _ = OTHERS[name]
    torch.manual_seed(0)
    model_type = getattr(transformers, model_class)
    model = model_type(model_type.config_class(**settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("saved")
    getattr(transformers, f"{processor}ImageProcessor")(**sizes).save_pretrained("saved")
    return model if name == "dinov3" else getattr(model, "vision_model", model.base_model)


def assert_same_tokens(name, model, photos, prefix, tolerance=1e-4):
    mpcache.extract(photos, "c.h5", backbone=name, dtype="float32", precision="fp32", device="cpu")
    tokens = tiny.features(Path("c.h5"))
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    with torch.no_grad():
        wanted = model(**processor([Image.open(photos / path) for path in tokens], return_tensors="pt"))[0]
    wanted = wanted.flatten(2).transpose(1, 2) if wanted.ndim == 4 else wanted[:, prefix:]
    assert tiny.relative_error(np.stack(list(tokens.values())), wanted) < tolerance


@pytest.mark.parametrize("name", OTHERS)
def test_other_models_run_through_the_library(name, photos):
    if name == "dinov3":  # its processor resizes in floats, so only an image of the input's size is exact
        for path in photos.rglob("*.jpg"):
            Image.open(path).resize((32, 32)).save(path)
    assert_same_tokens("saved", save_other(name), photos, OTHERS[name][-1])


@pytest.mark.pretrained
def test_a_published_resnet_is_fetched_again_for_predict(photos, shortcuts):
    name = "microsoft/resnet-50"
    assert_same_tokens(name, transformers.AutoModel.from_pretrained(name), photos, 0)
    mpcache.probe("c.h5", "run", head="knn")
    assert not Path("run/backbone.safetensors").exists()
    assert [row["label"] for row in mpcache.predict("run", photos)["predictions"]] == ["a", "b"]


@pytest.mark.parametrize("name", ["clip", "swin"])
def test_such_a_model_is_stored_and_exported(name, images, shortcuts):
    save_other(name)
    mpcache.extract(images, "c.h5", backbone="saved", img_size="32x64")
    assert mpcache.extract(images, "c.h5", backbone="saved")["extracted"] == 0
    shutil.rmtree("saved")
    wanted = mpcache.probe("c.h5", "run", head="linear")["metrics"]
    mpcache.export_onnx("run", device="cpu")
    assert mpcache.evaluate("run.onnx", images)["metrics"] == wanted


def test_a_wrapped_checkpoint_and_a_joint_processor_file(photos):
    model = save_other("clip")
    settings = Path("saved/preprocessor_config.json")
    Path("saved/processor_config.json").write_text(
        json.dumps({"image_processor": json.loads(settings.read_text())})
    )
    settings.unlink()
    torch.save({"state_dict": {f"net.{key}": value for key, value in model.state_dict().items()}}, "w.ckpt")
    for cache, weights in [("a.h5", None), ("b.h5", "w.ckpt")]:
        mpcache.extract(photos, cache, backbone="saved", weights=weights)
    assert np.array_equal(tiny.stock(Path("a.h5"), "tokens"), tiny.stock(Path("b.h5"), "tokens"))


def test_a_processor_with_other_steps_is_refused(photos):
    save_other("resnet")
    transformers.EfficientNetImageProcessor(**SQUARE).save_pretrained("saved")
    with pytest.raises(mpcache.MpcacheError, match="does more than resize, crop and normalise"):
        mpcache.extract(photos, backbone="saved")


def test_a_timm_model_that_transformers_saved(photos):
    model = transformers.TimmWrapperForImageClassification(
        transformers.TimmWrapperConfig(architecture="test_resnet")
    )
    model.save_pretrained("saved")
    mpcache.extract(photos, "c.h5", backbone="saved", img_size=64, precision="fp32")
    cache = Cache(Path("c.h5"))
    loader = Loader(cache.catalog.dataset.reader, cache.layout.backbone.preprocessing)
    pixels = loader.load([Request(item.path) for item in cache.catalog.dataset.items]).pixels
    pixels = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    rule = mpcache.info("c.h5")["backbone"]["preprocessing"]
    normalised = (pixels - torch.tensor(rule["mean"])[:, None, None]) / torch.tensor(rule["std"])[
        :, None, None
    ]
    wanted = model.eval().timm_model.forward_features(normalised).mean((2, 3)).detach()
    assert tiny.relative_error(np.sort(tiny.stock(Path("c.h5"), "summary"), 0), np.sort(wanted, 0)) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1, "out_features": None, "out_indices": None}, "do not fit.*Unexpected"),
        ({"num_hidden_layers": 3}, "do not fit.*Missing"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "code.Mine"}}, "does not know that type"),
        ({"model_type": "vit_mae"}, "masks patches at random"),
    ],
)
def test_a_config_that_does_not_suit_is_refused(change, message, photos):
    save_other("dinov3")
    config = Path("saved/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(mpcache.MpcacheError, match=message):
        mpcache.extract(photos, backbone="saved")
