"""DataFrames and datasets as sources, and `on_epoch`."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import tiny
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

import mpcache
from mpcache import MpcacheError

SPLITS = ("train", "val", "test")


class HubDataset(list):
    """Rows as Hugging Face's library gives them: named, with the classes' names kept apart."""

    features = property(lambda self: {"labels": SimpleNamespace(names=list(tiny.COLOURS))})


def frame_of(images):
    paths = sorted(images.rglob("*.png"), key=lambda path: SPLITS.index(path.parts[-3]))
    return pandas.DataFrame(
        {"path": paths, "label": [p.parent.name for p in paths], "split": [p.parts[-3] for p in paths]}
    )


def by_split(convert):
    return lambda images: {split: convert(ImageFolder(images / split)) for split in SPLITS}


SOURCES = {
    "paths": frame_of,
    "images": lambda images: frame_of(images).assign(image=lambda frame: [Image.open(p) for p in frame.path]),
    "torchvision": by_split(lambda folder: torch.utils.data.Subset(folder, range(len(folder)))),
    "tensors": by_split(lambda folder: ImageFolder(folder.root, transforms.ToTensor())),
    "pairs": by_split(lambda folder: [(np.asarray(image), folder.classes[label]) for image, label in folder]),
    "hub": by_split(lambda folder: HubDataset({"image": image, "labels": label} for image, label in folder)),
}


def sorted_summaries(cache):
    labels, splits = tiny.column(cache, "label"), tiny.column(cache, "split")
    rows = sorted(
        (splits[path], labels[path], values.tolist())
        for path, values in tiny.features(cache, "summary").items()
    )
    return [row[:2] for row in rows], np.array([row[2] for row in rows])


@pytest.mark.parametrize("kind", SOURCES)
def test_a_source_in_memory_gives_the_cache_of_its_files(kind, images, cache):
    assert mpcache.extract(SOURCES[kind](images), "c.h5", **tiny.OPTIONS | {"workers": 2})["extracted"] == 63
    (labels, found), (wanted_labels, wanted) = sorted_summaries(Path("c.h5")), sorted_summaries(cache)
    assert labels == wanted_labels
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    assert mpcache.extract(SOURCES[kind](images), "c.h5")["extracted"] == 0


def test_a_cache_follows_changed_rows_and_refuses_another_dataset():
    rows = [(tiny.picture(seed), seed % 2) for seed in range(12)]
    mpcache.extract(rows, "c.h5", **tiny.OPTIONS)
    result = mpcache.extract([(tiny.picture(50), 0), (b"broken", 1), (rows[0][0], None), *rows[1:]], "c.h5")
    assert (result["extracted"], [one["path"] for one in result["skipped"]]) == (1, ["1"])
    assert result["unlabelled"] == 1
    with pytest.raises(MpcacheError, match="holds other images"):
        mpcache.extract([(tiny.picture(100 + seed), seed % 2) for seed in range(12)], "c.h5")
    with pytest.raises(MpcacheError, match="Give their dataset"):
        mpcache.probe("c.h5", tune="lora")
    assert (
        mpcache.extract([image for image, _ in rows], "u.h5", unlabelled=True, **tiny.OPTIONS)["images"] == 12
    )


@pytest.mark.parametrize(
    ("task", "label", "stored"),
    [
        ("multilabel", torch.tensor([1.0, 0, 1]), '["0", "2"]'),
        ("multilabel", ["cat", "dog"], '["cat", "dog"]'),
        ("regression", np.float32(0.5), "[0.5]"),
        ("regression", (1, -2.5), "[1.0, -2.5]"),
        ("classification", torch.tensor(0), "0"),
    ],
)
def test_labels_of_every_task(task, label, stored):
    mpcache.extract([(tiny.picture(0), label)], "c.h5", task=task, **tiny.OPTIONS)
    assert tiny.column(Path("c.h5"), "label") == {"0": stored}


def test_sources_that_cannot_work_are_refused(images):
    cases = {
        "random transforms": ImageFolder(images / "train", transforms.RandomHorizontalFlip()),
        "normalises images itself": [(torch.full((3, 9, 9), -2.0), 0)],
        "It is a generator": (row for row in []),
        "is empty": [],
        "train, val or test": {"holdout": [(tiny.picture(0), 0)]},
        "no label column": [tiny.picture(0)],
    }
    for message, source in cases.items():
        with pytest.raises(MpcacheError, match=message):
            mpcache.extract(source, "c.h5", **tiny.OPTIONS)


def test_live_training_from_memory_reports_each_epoch(images):
    epochs = []
    source = SOURCES["torchvision"](images)
    result = mpcache.probe(source, "run", tune="lora", epochs=2, on_epoch=epochs.append, **tiny.OPTIONS)
    history = mpcache.info("run")["history"]
    assert [{name: one[name] for name in history[0]} for one in epochs] == history
    assert (epochs[-1]["model"], epochs[-1]["val_top1"]) == ("mp-lora", result["metrics"]["val"]["top1"])


def test_listening_changes_no_weight(cache, run, shortcuts):
    epochs = []
    mpcache.probe(cache, "run", epochs=4, device="cpu", precision="fp32", on_epoch=epochs.append)
    assert [(one["epoch"], one["epochs"], "val_top1" in one) for one in epochs] == [
        (n, 4, True) for n in (1, 2, 3, 4)
    ]
    assert tiny.same_weights("run", run)


def test_fit_takes_a_dataset_and_names_its_candidates(images, no_export):
    epochs = []
    result = mpcache.fit(ImageFolder(images / "train"), on_epoch=epochs.append, **tiny.OPTIONS)
    assert result["metrics"]["val"]["top1"] == 1
    assert {"mp"} < {one["model"] for one in epochs} <= {Path(row["run"]).name for row in result["results"]}


def test_label_numbers_of_unequal_lengths_are_not_a_row_of_marks():
    rows = [(tiny.picture(n), np.array(label)) for n, label in enumerate([[0], [1, 2], [0, 1]])]
    mpcache.extract(rows, "c.h5", task="multilabel", **tiny.OPTIONS)
    assert list(tiny.column(Path("c.h5"), "label").values()) == ['["0"]', '["1", "2"]', '["0", "1"]']


def test_a_damaged_file_is_skipped_and_doubtful_class_names_are_pointed_out(flat_images):
    (flat_images / "blue/0000.png").write_text("damaged")
    folder = ImageFolder(flat_images)
    folder.classes += list("abcd")
    result = mpcache.extract(folder, "c.h5", **tiny.OPTIONS)
    assert (result["images"], result["skipped"][0]["path"]) == (29, "0")
    assert "names 7 classes" in result["warnings"][0]


def test_a_frame_of_paths_keeps_them_without_labels(flat_images):
    mpcache.extract(
        pandas.DataFrame({"path": ["blue/0000.png"]}),
        "c.h5",
        root=flat_images,
        unlabelled=True,
        **tiny.OPTIONS,
    )
    assert tiny.column(Path("c.h5"), "label") == {"blue/0000.png": ""}


def test_workers_say_that_the_images_of_a_cache_were_in_memory(model, monkeypatch):
    mpcache.extract([(tiny.picture(seed), "red") for seed in range(24)], "c.h5", **tiny.OPTIONS)
    monkeypatch.setattr("mpcache.data.images.workers.default_workers", lambda accelerated: 1)
    with pytest.raises(MpcacheError, match="in a program's memory"):
        mpcache.evaluate(model, "c.h5", split="train", device="cpu")
