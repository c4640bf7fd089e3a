"""`predict --explain`."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image

import mpcache


def explanations(folder="why"):
    return json.loads(Path(folder, "explanations.json").read_text())["explanations"]


def patch_on_grey(seed, colour, corner):
    """Only one corner of the image says what its class is."""
    pixels = np.random.default_rng(seed).normal(128, 1, (64, 64, 3))
    pixels[48 * corner : 48 * corner + 16, 48:] = tiny.COLOURS[colour]
    return Image.fromarray(pixels.astype(np.uint8))


@pytest.mark.parametrize("options", [{}, {"head": "linear"}, {"tune": "lora", "epochs": 8}])
def test_the_map_finds_the_deciding_patch(options, shortcuts, cli):
    for seed in range(48):
        colour = list(tiny.COLOURS)[seed % 3]
        tiny.save(patch_on_grey(seed, colour, seed % 2), Path(f"photos/{colour}/{seed}.png"))
    mpcache.extract("photos", "c.h5", crop_pct=1, **tiny.OPTIONS)
    mpcache.probe("c.h5", "run", **options)
    for corner in (0, 1):
        tiny.save(patch_on_grey(100, "red", corner), Path(f"new/{corner}<b>.png"))
    assert "why/report.html" in cli("predict", "run", "new", "--explain", "why").stdout
    splits = tiny.column(Path("c.h5"), "split")
    for corner, one in enumerate(explanations()):
        assert one["label"] == one["explained"] == "red"
        assert np.unravel_index(np.argmax(one["map"]), (4, 4)) == (3 * corner, 3)
        assert one["scores"]["top_masked"] < one["scores"]["random_masked"]
        assert [(near["label"], splits[near["path"]]) for near in one["nearest"]] == [("red", "train")] * 4
    page = Path("why/report.html").read_text()
    assert page.count("data:image/jpeg") == 12
    assert "<b>.png" not in page


@pytest.mark.parametrize(("task", "column"), [("multilabel", "tags"), ("regression", "angle,contrast")])
def test_a_live_run_of_another_task_gets_a_map_without_neighbours(task, column, shortcuts):
    root = tiny.stripes(Path("stripes"), {"train": 4, "val": 1})
    mpcache.probe(root / "table.csv", "run", task=task, label_column=column, head="linear", **tiny.OPTIONS)
    assert len(mpcache.predict("run", root / "val", explain="why")["predictions"]) == len(explanations()) == 4
    assert np.ptp(explanations()[0]["map"]) > 0
    assert "was not trained on a cache" in Path("why/report.html").read_text()


def test_what_cannot_be_explained_is_refused_first(run, model, images, cli):
    assert "Give its run" in cli("predict", model, images, "--explain", "why", status=1).stderr
    assert "at most 1,000" in cli("predict", run, *[images] * 16, "--explain", "why", status=1).stderr
    assert "not a page of" in cli("predict", run, images, "--explain", images, "--force", status=1).stderr
