"""Tiny datasets and backbones, and ways to look into a cache with stock libraries."""

import os
import runpy
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import mpcache
from mpcache.model.opening import open_model
from mpcache.training.checkpointer import Checkpoint
from mpcache.tuning import TUNINGS

REPOSITORY = Path(__file__).parents[1]
# The CUDA tests also run where zarr is not installed, and are rehearsed on the CPU; see benchmarks/gpu.py.
SUFFIX = ".zarr" if find_spec("zarr") else ".h5"
GPU = os.environ.get("MPCACHE_TEST_DEVICE", "cuda")
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (200, 50, 40)}
BACKBONE = {"backbone": "test_vit", "weights": "none", "img_size": 64, "backbone_args": {"depth": 1}}
OPTIONS = {**BACKBONE, "device": "cpu", "precision": "fp32", "workers": 0}
FLAGS = [
    *("--backbone", "test_vit", "--weights", "none", "--img-size", "64", "--backbone-args", '{"depth": 1}'),
    *("--device", "cpu", "--precision", "fp32"),
]
ON_CPU = {"device": "cpu", "precision": "fp32"}
DEEP = OPTIONS | {"backbone_args": {"depth": 3}}  # for the tests of middle blocks
IMAGE_TUNINGS = [name for name in TUNINGS if name not in ("prompt-tuning", "p-tuning-v2")]
# Name, constructor arguments, image size.
TUNABLE = {
    "vit": (
        "vit_small_patch14_reg4_dinov2",
        {"embed_dim": 16, "depth": 2, "num_heads": 2, "init_values": 0.5},
        28,
    ),
    "eva": ("eva02_base_patch14_224", {"embed_dim": 16, "depth": 2, "num_heads": 2}, 42),
    "eva-joined": (
        "eva02_tiny_patch14_224",
        {"embed_dim": 24, "depth": 2, "num_heads": 2, "init_values": 0.5},
        42,
    ),
    "beit": ("beit_base_patch16_224", {"embed_dim": 16, "depth": 2, "num_heads": 2}, 32),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"embed_dim": 16, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
        16,
    ),
    "convnext": ("convnext_atto", {"dims": [8, 8, 8, 16], "depths": [1, 0, 0, 1], "ls_init_value": 0.5}, 64),
    "as-mlp": ("as_mlp_tiny", {"embed_dim": 10, "depths": [1, 1]}, 16),
    "resnet": ("test_resnet", {"zero_init_last": False}, 64),
}


def picture(seed, colour="red", size=(45, 38)):
    noise = np.random.default_rng(seed).normal(0, 40, (size[1], size[0], 3))
    return Image.fromarray((noise + COLOURS[colour]).clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def dicom(path, values, kind="MONOCHROME2", **tags):
    import pydicom  # the GPU check does without it

    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(np.ascontiguousarray(values), kind, 8 * values.itemsize)
    scan.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    scan.save_as(path, enforce_file_format=True)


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
        import zarr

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


def examples(cache, split, name="summary"):
    """One split's rows of an array, in float64, and its labels, which must be whole numbers."""
    chosen = stock(cache, "images/split") == split
    rows, labels = (stock(cache, f"images/{part}")[chosen].tolist() for part in ("row", "label"))
    return stock(cache, name)[rows].astype(float), np.array(list(map(int, labels)))


def weights(run):
    return safetensors.numpy.load_file(f"{run}/weights.safetensors")


def same_weights(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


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


def documented_server(model):
    """The classifier of the script that --serve writes."""
    return runpy.run_path(REPOSITORY / "export/serve_images.py")["Classifier"](model, "cpu")


def reference_file(name):
    path = Path(os.environ.get("MPCACHE_TEST_DATA", REPOSITORY.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not in $MPCACHE_TEST_DATA")
    return path


def tunable(family):
    """The options of `probe` for a tiny backbone of that family."""
    name, arguments, side = TUNABLE[family]
    return OPTIONS | {"backbone": name, "backbone_args": arguments, "img_size": side}


def crops(run, count=8):
    """Pictures as a run's graph takes them."""
    pictures = [picture(seed, colour) for seed, colour in zip(range(count), cycle(COLOURS), strict=False)]
    return mpcache.load(run, device="cpu").preprocess(pictures)


def served(model, pixels):
    """A run's or an ONNX file's first output, for images that are already cropped."""
    return open_model(Path(model), "cpu", "fp32").forward(pixels).values


@contextmanager
def stopped_after_a_save():
    """As by Ctrl-C, once live training has saved its next epoch or scores."""
    save = Checkpoint.save

    def saving_and_stopping(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "save", saving_and_stopping), pytest.raises(KeyboardInterrupt):
        yield


def stripes(root, counts):
    """Noisy stripes whose direction is the class. Their colour and phase are random.

    `counts` gives each split's images per class. table.csv also has several labels and two numbers for each.
    """
    random, rows = np.random.default_rng(0), ["path,label,tags,angle,contrast,split"]
    y, x = np.mgrid[:32, :32]
    for split, count in counts.items():
        for number in range(4 * count):
            label, contrast = number % 4, random.uniform(25, 70)
            angle = 45 * label + random.uniform(-12, 12)
            along = x * np.cos(np.radians(angle)) + y * np.sin(np.radians(angle))
            wave = contrast * np.sin(0.45 * along + random.uniform(0, 2 * np.pi))
            pixels = wave[:, :, None] + random.uniform(100, 155, 3) + random.normal(0, 15, (32, 32, 3))
            path = f"{split}/{45 * label:03}/{number:03}.png"
            save(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), root / path)
            tags = ";".join(["slanted"] * (label % 2) + ["strong" if contrast > 45 else "faint"])
            rows.append(f"{path},{45 * label:03},{tags},{angle:.2f},{contrast:.2f},{split}")
    (root / "table.csv").write_text("\n".join(rows))
    return root
