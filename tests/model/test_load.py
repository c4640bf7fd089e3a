"""`mpcache.load`."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import tiny
import torch
from PIL import ExifTags, Image

import mpcache
from mpcache import MpcacheError


def without_paths(predictions):
    return [one | {"path": None} for one in predictions]


@pytest.mark.parametrize("kind", ["run", "model"])
def test_equal_pixels_give_equal_predictions(kind, images, request):
    path, files = request.getfixturevalue(kind), sorted((images / "val").rglob("*.png"))
    loaded = mpcache.load(path, device="cpu")
    wanted = mpcache.predict(path, files, device="cpu")["predictions"]
    assert loaded.predict(files) == loaded.predict(pandas.Series(files)) == wanted
    arrays = np.stack([Image.open(file) for file in files])
    tensors = torch.from_numpy(arrays).permute(0, 3, 1, 2)
    for given in (
        [file.read_bytes() for file in files],
        map(Image.open, files),
        arrays,
        [io.BytesIO(file.read_bytes()) for file in files],
        tensors,
        tensors / 255,
    ):
        assert loaded.predict(given) == without_paths(wanted)
    assert [one["label"] for one in loaded.predict(arrays[0])] == [wanted[0]["label"]]
    assert loaded.predict([]) == []


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", "png"),
        ("1", "png"),
        ("P", "gif"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("I;16", "png"),
        ("CMYK", "jpg"),
        ("RGB", "jpg"),
        ("RGB", "tif"),
    ],
)
def test_an_open_image_is_read_as_its_file_is(run, mode, suffix):
    image, exif = tiny.picture(0).convert("L" if mode == "I;16" else "RGB").convert(mode), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    if "A" in mode:
        image.putalpha(tiny.picture(1).convert("L"))
    image.save(file := f"a.{suffix}", exif=exif)
    of_file, of_image = mpcache.load(run).preprocess([file, Image.open(file)])
    np.testing.assert_array_equal(of_image, of_file)


def test_threads_share_a_model_and_keep_their_random_numbers(run):
    loaded, pictures = mpcache.load(run), [tiny.picture(seed, "green") for seed in range(24)]
    wanted, draws = list(map(loaded.predict, pictures)), []

    def predict(picture):
        draws.append(torch.rand(1, dtype=torch.float64).item())
        return loaded.predict(picture)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(predict, pictures)) == wanted
    assert len(set(draws)) == 24


def test_a_run_gives_embeddings_and_its_module(run, model, cache, images):
    loaded, file = mpcache.load(run, device="cpu"), "val/red/1010.png"
    np.testing.assert_allclose(
        loaded.embed([images / file])[0], tiny.features(cache, "summary")[file], atol=1e-5
    )
    [wanted] = loaded.predict(images / file)
    shares = loaded.module(torch.from_numpy(loaded.preprocess(images / file))).softmax(1)[0]
    assert dict(zip(loaded.classes, shares.tolist(), strict=True)) == pytest.approx(
        wanted["probabilities"], abs=1e-6
    )
    loaded.module.half().train()
    assert loaded.predict(images / file) == [wanted]
    with pytest.raises(MpcacheError, match="Load the run"):
        mpcache.load(model, device="cpu").embed(images / file)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"text", "Image 1: not an image"),
        ("gone.png", "gone.png: No such file"),
        (None, "a NoneType, not a path"),
        (np.full((9, 9), np.nan), "only NaN"),
        (np.zeros((9, 9, 3), int), "convert it to uint8"),
        (torch.full((3, 9, 9), -2.0), "normalises images itself"),
        (np.zeros(5, np.uint8), r"shape \(5,\)"),
    ],
)
def test_what_is_no_image_is_named(run, image, message):
    with pytest.raises(MpcacheError, match=message):
        mpcache.load(run).predict([tiny.picture(0), image])
