"""Miniature copies of published datasets. Each image's colour is its class, so a wrong label shows."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from scipy.io import savemat

import mpcache
from mpcache import MpcacheError
from mpcache.config.inputs import SourceConfig
from mpcache.papers.benchmarks import open_images

NAMES = list(tiny.COLOURS)
# Class and split of each image. Neither follows from the position.
IMAGES = [(n * 5 % 3, "test" if n % 4 == 1 else "val" if n % 7 == 2 else "train") for n in range(1, 25)]
TWO_WAY = [(kind, "train" if split == "val" else split) for kind, split in IMAGES]


def draw(root, path, number):
    tiny.save(tiny.picture(number, NAMES[IMAGES[number][0]]), root / path, format="PNG")
    return path


def lines(path, rows):
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def vtab(root):
    paths = [draw(root, f"images/{n:03}.jpg", n) for n in range(24)]
    for name, wanted in (("train800", "train"), ("val200", "val"), ("test", "test")):
        lines(root / f"{name}.txt", [(paths[n], k) for n, (k, split) in enumerate(IMAGES) if split == wanted])
    return IMAGES, ["0", "1", "2"]


def birds(root, ids, numbers, names):
    paths = [draw(root / "images", f"some/{n}.jpg", n) for n in range(24)]
    lines(root / "images.txt", zip(ids, paths, strict=True))
    lines(root / "image_class_labels.txt", [(ids[n], numbers[k]) for n, (k, _) in enumerate(IMAGES)][::-1])
    lines(root / "train_test_split.txt", [(ids[n], int(s == "train")) for n, (_, s) in enumerate(TWO_WAY)])
    lines(root / "classes.txt", names.items())


def cub(root):
    names = {1: "001.Jay", 2: "002.Greenfinch", 3: "003.Cardinal"}
    birds(root, range(1, 25), [1, 2, 3], names)
    return TWO_WAY, list(names.values())


def nabirds(root):
    names = {0: "Birds", 295: "Jay (Adult)", 313: "Greenfinch", 1010: "Cardinal"}
    birds(root, [f"00{n}e-4b" for n in range(24)], [295, 313, 1010], names)
    return TWO_WAY, ["0295 Jay (Adult)", "0313 Greenfinch", "1010 Cardinal"]


def flowers(root):
    for n in range(24):
        draw(root, f"jpg/image_{n + 1:05}.jpg", n)
    savemat(root / "imagelabels.mat", {"labels": np.array([[[2, 10, 102][k] for k, _ in IMAGES]], np.uint8)})
    sets = {"trnid": "train", "valid": "val", "tstid": "test"}
    savemat(
        root / "setid.mat",
        {key: [[n + 1 for n, (_, s) in enumerate(IMAGES) if s == split]] for key, split in sets.items()},
    )
    return IMAGES, ["2", "10", "102"]


def dogs(root):
    for split in ("train", "test"):
        chosen = [(n, k) for n, (k, s) in enumerate(TWO_WAY) if s == split]
        stems = [draw(root / "Images", f"n0{k}-dog/{n}.jpg", n).removesuffix(".jpg") for n, k in chosen]
        listed = {
            "annotation_list": np.array(stems, object)[:, None],
            "labels": [[k + 1.0] for _, k in chosen],
        }
        savemat(root / f"{split}_list.mat", listed)
    return TWO_WAY, ["n00-dog", "n01-dog", "n02-dog"]


def cars(root):
    (root / "devkit").mkdir(parents=True)
    for split, name in (("train", "devkit/cars_train_annos"), ("test", "cars_test_annos_withlabels")):
        chosen = [(n, k) for n, (k, s) in enumerate(TWO_WAY) if s == split]
        rows = [(5, k + 1, draw(root / f"cars_{split}", f"{i:05}.jpg", n)) for i, (n, k) in enumerate(chosen)]
        kind = [(field, object) for field in ("bbox_x1", "class", "fname")]
        savemat(root / f"{name}.mat", {"annotations": np.array([rows], kind)})
    savemat(
        root / "devkit/cars_meta.mat", {"class_names": np.array([["AM 2000", "Volvo C30", "Audi"]], object)}
    )
    return TWO_WAY, ["1 AM 2000", "2 Volvo C30", "3 Audi"]


def cifar_picture(number):
    return np.asarray(tiny.picture(number, NAMES[IMAGES[number][0]], (32, 32)))


def cifar(root):
    root.mkdir()
    for split in ("train", "test"):
        chosen = [(n, k) for n, (k, s) in enumerate(TWO_WAY) if s == split]
        records = [bytes([2 - k, k]) + cifar_picture(n).transpose(2, 0, 1).tobytes() for n, k in chosen]
        (root / f"{split}.bin").write_bytes(b"".join(records))
    (root / "fine_label_names.txt").write_text("\n".join(NAMES) + "\n\n")
    return TWO_WAY, NAMES


def vpt(root):
    cub(root)
    for split in ("train", "val", "test"):
        listed = {f"some/{n}.jpg": k + 1 for n, (k, s) in enumerate(IMAGES) if s == split}
        (root / f"{split}.json").write_text(json.dumps(listed, indent=1))
    return IMAGES, ["1", "2", "3"]


def imagenet(root):
    synsets, listed = (
        ["n01440764", "n01443537", "n01484850"],
        [(k, s.replace("test", "val")) for k, s in TWO_WAY],
    )
    for n, (k, split) in enumerate(listed):
        draw(root, f"{split}/{synsets[k]}/{n}.JPEG", n)
    (root / "train.json").write_text('{"images": []}')  # another tool's
    return listed, synsets


@pytest.mark.parametrize("write", [vtab, cub, nabirds, flowers, dogs, cars, cifar, vpt, imagenet])
def test_a_download_gives_its_official_splits_and_order_of_classes(write):
    wanted, classes = write(Path("data"))
    result = mpcache.extract("data", "c.h5", val_fraction=0, **tiny.OPTIONS)
    assert (result["classes"], result["skipped"]) == (classes, [])

    for n in range(24):
        size = (32, 32) if write is cifar else (45, 38)
        tiny.save(tiny.picture(n, NAMES[IMAGES[n][0]], size), Path(f"plain/all/{n}.png"))
    mpcache.extract("plain", "plain.h5", val_fraction=0, **tiny.OPTIONS)
    plain, cache = tiny.features(Path("plain.h5"), "summary"), Path("c.h5")
    labels, splits, found = tiny.column(cache, "label"), tiny.column(cache, "split"), {}
    for path, summary in tiny.features(cache, "summary").items():
        [same] = [n for n in range(24) if np.allclose(plain[f"all/{n}.png"], summary, atol=1e-4)]
        found[same] = (classes.index(labels[path]), splits[path])
    assert found == dict(enumerate(wanted))


def test_cifar_trains_live_and_is_evaluated_in_place():
    cifar(Path("data"))
    result = mpcache.probe("data", "run", head="linear", **tiny.OPTIONS)
    assert mpcache.evaluate("run", "data")["metrics"]["test"] == result["metrics"]["test"]
    assert result["metrics"]["test"]["top1"] == 1


@pytest.mark.parametrize(
    ("write", "name", "edit", "message"),
    [
        (vtab, "val200.txt", None, "lacks val200.txt"),
        (cub, "train_test_split.txt", None, "lacks train_test_split.txt"),
        (cub, "train_test_split.txt", lambda data: data[4:], "differ in the images 1"),
        (cub, "train_test_split.txt", lambda data: data.replace(b" 0", b" 2"), "not as published"),
        (cub, "images.txt", lambda data: data + b"1 some/3.jpg", "twice"),
        (flowers, "setid.mat", lambda data: data[:150], "setid.mat is not as published"),
        (dogs, "test_list.mat", lambda data: b"<html>", "test_list.mat is not as published"),
        (cars, "cars_test_annos_withlabels.mat", None, "lacks cars_test_annos_withlabels.mat"),
        (cifar, "test.bin", lambda data: data[:-1], "test.bin is not as published"),
        (cifar, "fine_label_names.txt", None, "lacks fine_label_names.txt"),
        (vpt, "test.json", lambda data: b'[["a.jpg", 1]]', "must be one object"),
        (vpt, "train.json", lambda data: b"", "train.json is not as published"),
        (vpt, "train.json", lambda data: b'{"a.jpg": null}', "must be one object"),
        (vpt, "train.json", lambda data: b'{"a.jpg": 1.5}', "must be one object"),
        (cub, "classes.txt", lambda data: data[10:], "lacks the classes 1"),
    ],
)
def test_a_broken_download_is_refused(write, name, edit, message):
    write(Path("data"))
    path = Path("data", name)
    path.write_bytes(edit(path.read_bytes())) if edit else path.unlink()
    with pytest.raises(MpcacheError, match=message):
        open_images("data", {}).read(SourceConfig())


@pytest.mark.parametrize("write", [vtab, nabirds, cifar, vpt])
def test_lists_that_windows_has_saved_read_the_same(write):
    write(Path("data"))
    clean = open_images("data", {}).read(SourceConfig())
    for path in (*Path("data").glob("*.txt"), *Path("data").glob("*.json")):
        path.write_text(path.read_text().replace("\n", " \n") + "\n", encoding="utf-8-sig", newline="\r\n")
    assert open_images("data", {}).read(SourceConfig()) == clean


def test_a_folder_of_tasks_is_not_read_as_classes():
    vtab(Path("tasks/eurosat"))
    vtab(Path("tasks/dtd"))
    with pytest.raises(MpcacheError, match="--recipe vtab"):
        mpcache.extract("tasks", **tiny.OPTIONS)


def test_classes_named_like_corruptions_are_classes():
    for name in ("fog/1/a.png", "snow/1/b.png"):
        tiny.save(Image.new("RGB", (4, 4)), Path("weather", name))
    assert open_images("weather", {}).read(SourceConfig()).classes == ["fog", "snow"]
