"""Miniature sets whose colours decide the answers."""

import pkgutil
import shutil
from pathlib import Path

import pytest
import tiny
from timm.data import ImageNetInfo

import mpcache
from mpcache import MpcacheError
from mpcache.papers.datasets import ALEXNET_ERRORS

TENCH, GOLDFISH, STINGRAY = "n01440764", "n01443537", "n01498041"  # in neither; in -R; in -A and -R
SYNSETS = {"blue": TENCH, "green": GOLDFISH, "red": STINGRAY}


@pytest.fixture(scope="module")
def imagenet_run(images, tmp_path_factory):
    root = shutil.copytree(images, tmp_path_factory.mktemp("imagenet") / "images")
    for folder in list(root.glob("*/*")):
        folder.rename(folder.with_name(SYNSETS[folder.name]))
    return mpcache.probe(root, root.with_name("run"), head="linear", **tiny.OPTIONS)["run"]


def test_imagenet_a_keeps_only_its_own_classes_logits(imagenet_run):
    for seed, colour in enumerate(SYNSETS):
        tiny.save(tiny.picture(seed, colour), Path("imagenet-a", STINGRAY, f"{seed}.png"))

    def top1(source, **options):
        result = mpcache.evaluate(imagenet_run, source, **options)
        return result["restricted_to"], round(3 * result["metrics"]["test"]["top1"])

    assert top1("imagenet-a") == ("imagenet-a", 3)
    assert top1("imagenet-a", restrict="none") == (None, 1)
    mpcache.extract("imagenet-a", "a.h5", val_fraction=0.4, **tiny.OPTIONS)
    assert mpcache.evaluate(imagenet_run, "a.h5")["splits"] == {"test": 3}
    Path("imagenet-a").rename("other")
    assert top1("other") == (None, 1)
    assert top1("other", restrict="source") == ("source", 3)
    tiny.save(tiny.picture(9), Path("other", TENCH, "0.png"))
    with pytest.raises(MpcacheError, match=f"not among imagenet-r's: {TENCH}"):
        top1("other", restrict="imagenet-r")


def test_imagenet_r_is_known_by_its_200_classes(imagenet_run):
    indices = pkgutil.get_data("timm.data", "_info/imagenet_r_indices.txt").split()
    for name in map(ImageNetInfo().index_to_label_name, map(int, indices)):
        tiny.save(
            tiny.picture(0, "green" if name == GOLDFISH else "red", (8, 8)), Path("data", name, "0.png")
        )
    result = mpcache.evaluate(imagenet_run, "data")
    assert (result["restricted_to"], result["metrics"]["test"]["top1"]) == ("imagenet-r", 2 / 200)


def test_imagenet_c_gives_each_corruptions_error_and_the_mce(cli, imagenet_run):
    wrong = {"fog": (4, 5), "contrast": (5,), "spatter": (1, 2, 3, 4, 5)}  # the last is no part of the mCE
    for name in (*ALEXNET_ERRORS, "spatter"):
        for severity in range(1, 6):
            colour = "blue" if severity in wrong.get(name, ()) else "red"
            for n in range(3 if (name, severity) == ("fog", 1) else 1):
                tiny.save(tiny.picture(n, colour), Path("c", name, str(severity), STINGRAY, f"{n}.png"))
    result = cli("eval", imagenet_run, "c", "--json")
    errors = {name: one["error"] for name, one in result["corruptions"].items() if one["error"]}
    assert errors == {"fog": 0.4, "contrast": 0.2, "spatter": 1}
    assert result["mce"] == pytest.approx((0.4 / 0.819324 + 0.2 / 0.853204) / 15)
    shutil.rmtree("c/snow/2")
    partial = cli("eval", imagenet_run, "c")
    assert "mCE" not in partial.stdout
    assert "lack some of the five severities: snow" in partial.stderr


def test_a_split_copy_of_imagenet_a_is_not_scored_on_its_training_images(imagenet_run):
    for seed, split in enumerate(["train", "train", "test"]):
        tiny.save(tiny.picture(seed), Path("imagenet-a", split, STINGRAY, f"{seed}.png"))
    result = mpcache.evaluate(imagenet_run, "imagenet-a")
    assert (result["restricted_to"], result["splits"]) == ("imagenet-a", {"test": 1})
