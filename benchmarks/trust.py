"""How well `audit`, the novelty score and `--explain` work on real data.

    python -m benchmarks.trust CACHE OTHER_CACHE

Both caches need class labels and all three splits. Extract the other with `--like CACHE`. Neither is changed.
"""

import csv
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

import mpcache
from mpcache.cache.reader import Cache
from mpcache.data.dataset import Item

PLANTED = 50
TRIALS = 5
EXPLAINED = 40


def relabelled(cache: Path, items: list[Item], **options: Any) -> Path:
    """Give a scratch cache these labels, which computes nothing."""
    with (table := cache.with_suffix(".csv")).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label", "split"), *(item[:3] for item in items)])
    mpcache.extract(table, cache, **options)
    return cache


def planted_errors(scratch: Path, items: list[Item], seed: int) -> tuple[int, int, float]:
    """How many are among the first suspects of all splits and of training alone, and the seconds."""
    random = np.random.default_rng(seed)
    classes = sorted({item.label for item in items})
    chosen = random.choice([item.path for item in items if item.split == "train"], PLANTED, replace=False)
    planted = [
        item._replace(label=random.choice([name for name in classes if name != item.label]))
        if item.path in chosen
        else item
        for item in items
    ]
    result = mpcache.audit(relabelled(scratch, planted), scratch.with_name("audit"), force=True)
    lists = result["suspects"], [one for one in result["suspects"] if one["split"] == "train"]
    overall, of_training = (sum(one["path"] in chosen for one in suspects[:PLANTED]) for suspects in lists)
    return overall, of_training, result["seconds"]


def novelty(run: Path, cache: Path, items: list[Item]) -> list[float]:
    """The scores of the test images among these."""
    scores = {one["path"]: one["novelty"] for one in mpcache.predict(run, cache, top_k=1)["predictions"]}
    return [scores[item.path] for item in items if item.split == "test"]


def auroc(known: list[float], strange: list[float]) -> float:
    return roc_auc_score([0] * len(known) + [1] * len(strange), known + strange)


def near_novelty(cache: Path, scratch: Path, items: list[Item], third: int) -> float:
    """The AUROC between the classes of a model and a third of the classes that it was not trained on."""
    left_out = sorted({item.label for item in items})[third::3]
    known = [item for item in items if item.label not in left_out]
    run = scratch.with_name("near")
    mpcache.probe(relabelled(scratch, known), run, head="linear", force=True)
    return auroc(
        novelty(run, cache, known), novelty(run, cache, [item for item in items if item.label in left_out])
    )


def main(cache: Path, other: Path, folder: Path) -> None:
    dataset = Cache(cache).catalog.dataset
    run = folder / "run"
    scratch = folder / cache.name
    (shutil.copytree if cache.is_dir() else shutil.copyfile)(cache, scratch)
    items = dataset.items
    overall, of_training, seconds = zip(
        *(planted_errors(scratch, items, seed) for seed in range(TRIALS)), strict=True
    )
    print(f"Planted errors in the top {PLANTED}: {overall}; of training alone: {of_training}.")
    print(f"An audit took {np.median(seconds):.1f} s.")

    mpcache.probe(cache, run)
    known = novelty(run, cache, items)
    print(f"Far AUROC: {auroc(known, novelty(run, other, Cache(other).catalog.dataset.items)):.4f}.")
    print(f"Test images above 0.95: {np.mean(np.array(known) > 0.95):.1%}.")
    print("Near AUROC:", *(f"{near_novelty(cache, scratch, items, third):.3f}" for third in range(3)))

    tested = dataset.split("test")
    mpcache.predict(
        run,
        [dataset.root / item.path for item in tested[:: len(tested) // EXPLAINED]],
        explain=folder / "why",
    )
    scores = [
        one["scores"] for one in json.loads((folder / "why/explanations.json").read_text())["explanations"]
    ]
    means = {name: round(float(np.mean([one[name] for one in scores])), 3) for name in scores[0]}
    wins = sum(one["top_masked"] < one["random_masked"] for one in scores)
    print(f"Mean probability: {means}. The top tokens lower it more in {wins} of {len(scores)} images.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(work))
