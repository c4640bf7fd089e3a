"""Tiny datasets and backbones, and ways to look into a cache with stock libraries."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image

REPOSITORY = Path(__file__).parents[1]
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (200, 50, 40)}
BACKBONE = {"backbone": "test_vit", "weights": "none", "img_size": 64, "backbone_args": {"depth": 1}}
OPTIONS = {**BACKBONE, "device": "cpu", "precision": "fp32", "workers": 0}
FLAGS = [
    *("--backbone", "test_vit", "--weights", "none", "--img-size", "64", "--backbone-args", '{"depth": 1}'),
    *("--device", "cpu", "--precision", "fp32"),
]


def picture(seed, colour="red", size=(45, 38)):
    noise = np.random.default_rng(seed).normal(0, 40, (size[1], size[0], 3))
    return Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def class_folders(root, per_class, first_seed=0):
    seeds = iter(range(first_seed, first_seed + 10**6))
    for colour in COLOURS:
        for seed, _ in zip(seeds, range(per_class), strict=False):
            save(picture(seed, colour), root / colour / f"{seed:04}.png")
    return root


def split_folders(root):
    for number, (split, per_class) in enumerate({"train": 12, "val": 4, "test": 5}.items()):
        class_folders(root / split, per_class, 1000 * number)
    return root


def stock(cache, name):
    if cache.suffix == ".zarr":
        return zarr.open_group(cache, mode="r")[name][...]
    with h5py.File(cache, "r") as file:
        return file[name].asstr()[...] if file[name].dtype.kind == "S" else file[name][...]


def column(cache, name):
    """Path → that image's entry in a column of the table."""
    return dict(
        zip(stock(cache, "images/path").tolist(), stock(cache, f"images/{name}").tolist(), strict=True)
    )


def features(cache, name="tokens"):
    """Path → that image's row of an array."""
    values = stock(cache, name)
    return {path: values[row] for path, row in column(cache, "row").items()}


def contents(path):
    files = [path] if path.is_file() else [file for file in sorted(path.rglob("*")) if file.is_file()]
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def relative_error(found, wanted):
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def probabilities(result):
    return np.array([[p for _, p in sorted(row["probabilities"].items())] for row in result["predictions"]])


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def reference_file(name):
    path = Path(os.environ.get("MPCACHE_TEST_DATA", REPOSITORY.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not in $MPCACHE_TEST_DATA")
    return path
