"""The transformers library is the oracle, from the image file on."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images

import mpcache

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
def test_saved_folders(model_class, settings, prefix, photos, tmp_path):
    torch.manual_seed(0)
    model_type = getattr(transformers, model_class)
    model = model_type(model_type.config_class(**SMALL, **settings))
    for parameter in model.parameters():  # so that no tensor can be swapped for another unnoticed
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("saved", max_shard_size="100KB" if prefix == 5 else "1GB")
    if model_class.startswith("ViT"):
        transformers.ViTImageProcessor(size={"height": 64, "width": 64}).save_pretrained("saved")
    else:
        transformers.BitImageProcessor(**CROPPING).save_pretrained("saved")
    assert_equal_to_transformers("saved", photos, tmp_path, prefix)


def test_other_model_types_are_refused(photos):
    transformers.ResNetConfig().save_pretrained("saved")
    with pytest.raises(mpcache.MpcacheError, match=r"type 'resnet'.*timm name"):
        mpcache.extract(photos, backbone="saved")
