"""Small trainings whose results are recorded in fixtures/golden.json, so that a refactoring can be proved.

`python tests/golden.py FOLDER` trains them there and records the cases that the file lacks. A recorded case
changes only when its method is meant to change: remove its line, and say why in the commit.
"""

import json
import sys
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy
import timm
import tiny
import xxhash

import mpcache
from mpcache.specs import FIRST_DECODING

RECORD = Path(__file__).with_name("fixtures") / "golden.json"
HEADS = ("linear", "knn", "mp", "attentive", "ridge", "mlp", "gap", "mhc3", "gcp", "bcnn", "isqrt-cov")
SOLVED = ("linear", "knn", "ridge")
TUNINGS = (
    *("psrp", "ssf", "adaptformer", "adapter", "lora", "vpt-shallow", "vpt-deep", "e2vpt"),
    *("bias", "partial", "sidetune", "full"),
)
TASKS = {
    "classification": {"label_column": "label"},
    "multilabel": {"label_column": "tags"},
    "regression": {"label_column": "angle,contrast"},
}
ARGUMENTS = {"depth": 2, "embed_dim": 32, "patch_size": 8}
MACHINE = {"device": "cpu", "precision": "fp32", "workers": 0}
STEPS = {"epochs": 2, "batch_size": 8, "lr": 2e-3}
WIDTHS = {"mp": 32, "mhc3": 32, "ridge": 8, "gcp": 8, "bcnn": 8, "isqrt-cov": 8}


def case(source, head, task="classification", **options):
    steps = {} if head in SOLVED and "tune" not in options and "optimiser" not in options else STEPS
    width = {"width": WIDTHS[head]} if head in WIDTHS else {}
    if head in (
        "attentive",
        "mlp",
    ):  # before a BatchNorm, AdamW would magnify gradients that are mere rounding
        steps = steps | {"optimiser": "sgd", "lr": 0.02}
    return {"source": source, "task": task, "options": {"head": head, **steps, **width, **options}}


CASES = {
    **{f"{source}-{head}": case(source, head) for source in ("cached", "live") for head in HEADS},
    **{f"tuned-{name}": case("live", "mp", tune=name) for name in TUNINGS},
    **{
        f"{source}-{head}-{task}": case(source, head, task)
        for task in ("multilabel", "regression")
        for source in ("cached", "live")
        for head in ("linear", "mp", "attentive")
    },
    "tuned-multilabel": case("live", "linear", "multilabel", tune="lora", balance=True, mixup=0.5),
    "tuned-regression": case("cached", "mp", "regression", tune="psrp"),
    "search-and-refit": case(
        "cached", "mp", lr=[1e-4, 3e-3], weight_decay=[0.0, 5.0], refit=True, train_tokens=6
    ),
    "sgd": case("cached", "linear", optimiser="sgd", lr=None, base_lr=[0.5], ema=0.9, balance=True),
    "lars": case("cached", "linear", optimiser="lars", lr=5.0, batch_norm=True, init_std=0.01),
    "shots": case("cached", "gap", shots=3, seed=2, schedule="epoch", cooldown=0.5, accumulate=2),
    "augmented": case("live", "gap", tune="bias", crop="paper", cutmix=1.0, drop_path=0.2, head_lr=0.01),
    "pruned": case(
        "live", "linear", tune="e2vpt", prompts=4, prune_tokens=0.5, prune_segments=0.25, refit=True
    ),
    "warm-start": case("cached", "mp", tune="lora", init="cached-mp", lr=None),
}


@cache
def dataset(folder):
    """The table, and the backbone's options. Its weights come from NumPy, and so are the same everywhere."""
    table = tiny.stripes(folder / "stripes", {"train": 6, "val": 4, "test": 3}) / "table.csv"
    random, state = np.random.default_rng(0), {}
    for name, values in timm.create_model("test_vit", img_size=32, **ARGUMENTS).state_dict().items():
        is_scale = "norm" in name and name.endswith("weight")
        state[name] = (is_scale + random.integers(-128, 129, values.shape) / 1024).astype(np.float32)
    safetensors.numpy.save_file(state, weights := folder / "weights.safetensors")
    backbone = {"backbone": "test_vit", "weights": weights, "img_size": 32, "backbone_args": ARGUMENTS}
    return table, backbone | {"resize_mode": "shortest", "flip": True, "group_column": "none"}


@cache
def cache_for(task, folder):
    table, backbone = dataset(folder)
    options = {"task": task, "dtype": "float32", "views": 1, **TASKS[task], **backbone, **MACHINE}
    return mpcache.extract(table, folder / f"{task}.h5", **options)["cache"]


@cache
def train(name, folder):
    source, task, options = CASES[name].values()
    options = (
        {"balance": False}
        | options
        | MACHINE
        | ({"side_backbone": "test_resnet"} if name == "tuned-sidetune" else {})
    )
    if "init" in options:
        options["init"] = train(options["init"], folder)
    if source == "cached":
        source = cache_for(task, folder)
        options |= {"flip": True} if "tune" in options else {}
    else:
        source, backbone = dataset(folder)
        options |= {"task": task, **TASKS[task], **backbone}
        options |= {"weights": "none"} if name == "tuned-sidetune" else {}  # or its side is downloaded
    mpcache.probe(source, folder / name, **options)
    return folder / name


def outcome(name, folder):
    """`exact` must be equal on every machine, and `close` equal up to rounding."""
    run = train(name, folder)
    record = json.loads((run / "run.json").read_text())
    for setting in record["path_keys"]:
        record["settings"][setting] = "FOLDER/" + record["settings"][setting]
    record["settings"].pop("resize_mode", None)  # it only keeps the pilot from changing the framing
    record["settings"].pop("group_column", None)
    if record["backbone"]["origin"] == "random":  # their last bits depend on the CPU
        del record["backbone"]["weights_hash"]
    for rule in FIRST_DECODING:  # the records are older than these, which change none of their images
        del record["backbone"]["preprocessing"][rule]
    weights = dict(sorted(tiny.weights(run).items()))
    described = {
        key: record[key] for key in ("task", "head", "tuning", "backbone", "shape", "classes", "settings")
    }
    served = tiny.served(run, mpcache.load(run, device="cpu").preprocess(first_by_content(folder)))
    return {
        "exact": {
            **{key: digest(value) for key, value in described.items()},
            "weight_names": digest({key: values.shape for key, values in weights.items()}),
            **{key: record[key] for key in ("mode", "trainable_parameters")},
            "warnings": len(record["warnings"]),
        },
        "close": rounded(
            {
                "metrics": record["metrics"],
                "choices": record["choices"],
                "losses": [entry["loss"] for entry in record["history"]],
                "output": record["output"],
                "served": served.ravel().tolist(),
                "weight_norms": [float(np.linalg.norm(values.astype(float))) for values in weights.values()],
            }
        ),
    }


@cache
def first_by_content(folder):
    files = (folder / "stripes").rglob("*.png")
    return sorted(files, key=lambda file: xxhash.xxh3_128_digest(file.read_bytes()))[:2]


def digest(value):
    return xxhash.xxh32_hexdigest(json.dumps(value, sort_keys=True).encode())


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.5g}"))


if __name__ == "__main__":
    recorded = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    recorded |= {name: outcome(name, Path(sys.argv[1]).resolve()) for name in CASES if name not in recorded}
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
