"""Related images stay together wherever images are held out."""

import shutil
from collections import defaultdict
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import mpcache
from mpcache.cache.reader import Cache
from mpcache.data.groups import are_related
from mpcache.data.splits import make_folds
from mpcache.errors import MpcacheError
from mpcache.metrics import linalg

pytestmark = pytest.mark.usefixtures("shortcuts", "no_pilot")
ROOT = Path("photos")
FLAGS = tiny.OPTIONS | {"img_size": 32}


def subject(number, retake=0):
    """A pattern of its own, which says nothing of its class, under a little noise."""
    pattern = np.random.default_rng(number).integers(0, 256, (2, 2, 3)).repeat(16, 0).repeat(16, 1)
    noise = np.random.default_rng([number, retake]).normal(0, 2, pattern.shape)
    return Image.fromarray((pattern + noise).clip(0, 255).astype(np.uint8))


def write(pattern, subjects=range(30), retakes=range(4), alike=False):
    """Return each image's subject by its path. Unless they are `alike`, only the path relates them."""
    owners = {}
    for number in subjects:
        for retake in retakes:
            path = pattern.format(
                label="ab"[number % 2], subject=f"s{number:03}", retake=retake, n=997 * retake + number
            )
            tiny.save(subject(number, retake) if alike else subject(1000 * retake + number), ROOT / path)
            owners[path] = number
    return owners


def divided(owners, splits):
    sides = defaultdict(set)
    for path, split in splits.items():
        sides[owners[path]].add(split)
    assert "val" in splits.values()
    return sum(len(found) > 1 for found in sides.values())


def stored_splits(cache="c.h5"):
    return tiny.column(Path(cache), "split")


@pytest.mark.parametrize(
    ("pattern", "source"),
    [
        ("{label}/{subject}/{retake}.png", "folders"),
        ("{label}/images/{subject}/day{retake}/0.png", "folders"),
        ("{label}/{subject}_jpg.rf.{n:032x}.png", "file names"),
        ("{label}/{subject}_aug_{retake}.png", "file names"),
        ("{label}/{subject}-rot{retake}0-flipped.png", "file names"),
    ],
)
def test_paths_show_the_groups(pattern, source):
    owners = write(pattern)
    groups = mpcache.extract(ROOT, "c.h5", **FLAGS)["groups"]
    assert (groups["images"], groups["source"].split(" and ")[0]) == (120, source)
    assert divided(owners, stored_splits()) == 0
    assert mpcache.extract(ROOT, "off.h5", group_column="none", **FLAGS)["groups"] is None
    assert divided(owners, stored_splits("off.h5")) > 5


def test_a_folder_for_each_exposure_is_no_subject():
    owners = write("{label}/exposure{retake}/{subject}.png", retakes=range(5), alike=True)
    assert mpcache.extract(ROOT, "c.h5", **FLAGS)["groups"]["source"] == "look-alikes"
    before = stored_splits()
    assert divided(owners, before) == 0
    mpcache.extract(ROOT, "c.h5")
    assert stored_splits() == before
    mpcache.extract(ROOT, "c.h5", group_column="none")
    assert divided(owners, stored_splits()) > 5
    mpcache.extract(ROOT, "c.h5", group_column="auto")
    assert divided(owners, stored_splits()) == 0


def test_names_that_start_anew_in_each_split_are_no_leak(run):
    for split, first in (("train", 0), ("test", 500)):
        for number in range(24):
            tiny.save(
                subject(first + number), ROOT / f"{split}/{'ab'[number % 2]}/video{number // 4}/{number}.png"
            )
    assert mpcache.extract(ROOT, "c.h5", class_depth=1, **FLAGS)["warnings"] == []
    for number in range(12):
        tiny.save(tiny.picture(number), Path(f"new/{'red' if number % 2 else 'blue'}/images/{number}.png"))
    assert mpcache.evaluate(run, "new")["intervals"]["test"][0] > 0.2  # of twelve images, and not of two


def test_a_few_folders_in_a_class_are_kinds_and_not_subjects():
    write("{label}/kind{retake}/{subject}.png", retakes=range(2))
    mpcache.extract(ROOT, "c.h5", **FLAGS)
    assert set(tiny.column(Path("c.h5"), "group").values()) == {""}


@pytest.mark.parametrize(
    ("column", "is_group"), [("lesion_id", True), ("Case No", True), ("photographer", False)]
)
def test_a_column_of_subjects_is_the_group(column, is_group):
    owners = write("{label}-{n}.png")
    rows = [f"{path},{path[0]},{number}" for path, number in owners.items()]
    (ROOT / "t.csv").write_text("\n".join([f"image,label,{column}", *rows]))
    groups = mpcache.extract(ROOT / "t.csv", "c.h5", **FLAGS)["groups"]
    assert (groups == {"count": 30, "images": 120, "source": "column"}) == is_group
    assert (divided(owners, stored_splits()) == 0) == is_group


@pytest.mark.parametrize("is_anonymous", [False, True])
def test_dicom_patients_stay_together_and_their_ids_are_not_stored(is_anonymous):
    owners = {}
    for number in range(48):
        path = f"{'ab'[number % 2]}/{number}.dcm"
        patient = "anonymous" if is_anonymous else f"secret{number % 12}"
        tiny.dicom(ROOT / path, np.asarray(subject(number).convert("L")), PatientID=patient)
        owners[path] = number % 12
    first = mpcache.extract(ROOT, "c.h5", **FLAGS)
    assert mpcache.extract(ROOT, "c.h5")["groups"] == first["groups"]
    assert first["splits"]["val"] >= 8
    assert b"secret" not in Path("c.h5").read_bytes()
    if not is_anonymous:
        assert first["groups"] == {"count": 12, "images": 48, "source": "DICOM"}
        assert divided(owners, stored_splits()) == 0


def test_retakes_are_found_by_their_features_and_the_estimate_is_true(cli):
    """The labels are arbitrary, so only a leak can beat the baseline."""
    owners = write("{label}/{n}.png", range(60), alike=True)
    assert "240 training images form" in cli("extract", ROOT, "-o", "c.h5", *tiny.FLAGS).stderr
    assert divided(owners, stored_splits()) == 0
    folds = make_folds(Cache(Path("c.h5")).catalog.dataset.items, 3)
    assert len({(owners[item.path], n) for n, fold in enumerate(folds) for item in fold}) == 60
    mpcache.extract(ROOT, "off.h5", group_column="none", **tiny.OPTIONS)
    true, leaky = (mpcache.probe(name, head="knn", force=True) for name in ("c.h5", "off.h5"))
    assert true["metrics"]["val"]["top1"] < 0.8 < 0.95 < leaky["metrics"]["val"]["top1"]
    # Whole subjects were held out, so the model is trained on them afterwards.
    assert [mpcache.info(run["run"])["settings"]["refit"] for run in (true, leaky)] == [True, False]


def test_live_training_holds_out_as_a_cache_does():
    write("{label}/{n}.png", alike=True)
    mpcache.extract(ROOT, "c.h5", **FLAGS)
    mpcache.probe("c.h5", "cached", head="linear", refit=False)
    mpcache.probe(ROOT, "live", head="linear", **FLAGS)
    assert np.array_equal(*(mpcache.load(name).run.trained_on for name in ("cached", "live")))


def test_new_retakes_join_their_subject_and_move_nothing(cache_path):
    owners = write("{label}/{n}.png", alike=True)
    mpcache.extract(ROOT, cache_path, views=1, **FLAGS)
    before = stored_splits(cache_path)
    owners |= write("{label}/{n}.png", range(40), retakes=[4, 5], alike=True)
    mpcache.extract(ROOT, cache_path)
    assert before.items() <= stored_splits(cache_path).items()
    assert divided(owners, stored_splits(cache_path)) == 0
    assert mpcache.verify(cache_path)["ok"]


def test_a_cache_that_was_never_searched_gets_a_sound_split(monkeypatch):
    owners = write("{label}/{n}.png", alike=True)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("mpcache.data.dataset.Dataset.needs_lookalikes", False)
        mpcache.extract(ROOT, "c.h5", views=1, **FLAGS)
        old = mpcache.probe("c.h5", "old", head="linear")
    assert divided(owners, stored_splits()) > 5
    new = mpcache.probe("c.h5", "new", head="linear", refit=False)
    for name, result in (("old", old), ("new", new)):  # each is scored on the images that it has not seen
        assert mpcache.evaluate(name, "c.h5")["metrics"]["val"] == pytest.approx(result["metrics"]["val"])
    with pytest.raises(MpcacheError, match="or on related ones"):  # the old run would win by its leak
        mpcache.compare(["new", "old"])
    mpcache.extract(ROOT, "c.h5")
    assert divided(owners, stored_splits()) == 0
    assert mpcache.probe("c.h5", "again", head="linear", refit=False)["baseline"] == new["baseline"]
    assert np.array_equal(*(mpcache.load(name).run.trained_on for name in ("new", "again")))


def test_given_splits_stay_and_their_clean_part_is_scored(cli):
    write("train/{label}/{n}.png", alike=True)
    write("val/{label}/{n}.png", range(200, 210), retakes=[0], alike=True)
    leaked = write("test/{label}/{n}.png", range(12), retakes=[7], alike=True)
    clean = write("test/{label}/{n}.png", range(130, 140), retakes=[0], alike=True)
    result = mpcache.extract(ROOT, "c.h5", **FLAGS)
    assert result["splits"] == {"train": 120, "val": 10, "test": 22}
    assert "of the 22 test images share a group" in result["warnings"][0]
    dataset = Cache(Path("c.h5")).catalog.dataset
    flagged = {
        item.path
        for item in compress(
            dataset.split("test"), are_related(dataset.split("test"), dataset.split("train"))
        )
    }
    assert leaked.keys() <= flagged
    assert len(flagged & clean.keys()) <= 1  # a random backbone sees little more than the mean colour
    result = mpcache.probe("c.h5", "run", head="knn")
    assert (
        f"on the {22 - len(flagged)} images unrelated to the training ones"
        in cli("eval", "run", "c.h5").stdout
    )
    for path in flagged:
        (ROOT / path).unlink()
    assert result["clean"]["test"]["metrics"] == mpcache.evaluate("run", ROOT / "test")["metrics"]["test"]


def test_classes_that_are_one_subject_each_still_get_a_validation_split_and_a_warning():
    write("{subject}/{n}.png", range(40), retakes=range(3), alike=True)
    result = mpcache.extract(ROOT, "c.h5", **FLAGS)
    assert result["splits"]["val"] == 40
    assert "val images share a group" in result["warnings"][0]


def test_with_few_subjects_each_is_judged_by_a_model_that_never_saw_it():
    write("{label}/{subject}/{retake}.png", range(40), alike=True)
    write("alone/{subject}/{retake}.png", [99], alike=True)
    mpcache.extract(ROOT, "c.h5", **FLAGS)
    alone = mpcache.probe("c.h5", "alone", head="knn", refit=False)
    in_turn = mpcache.probe("c.h5", "run", head="knn")
    assert "160 images, without the classes that have one subject: alone." in in_turn["warnings"][-1]
    low, high = in_turn["intervals"]["val"]
    assert low < 0.5 < high < 0.8  # the labels are arbitrary, and a leak would give 1
    assert high - low < 0.6 * np.ptp(alone["intervals"]["val"])
    assert in_turn["baseline"]["val"]["top1"] == 0.5
    assert len(mpcache.load("run").run.trained_on) == 164


def test_subjects_that_are_too_few_for_folds_still_train():
    owners = write("{label}/{subject}_aug_{retake}.png", range(4), retakes=range(8))
    mpcache.extract(ROOT, "c.h5", **FLAGS)
    assert divided(owners, stored_splits()) == 0
    result = mpcache.probe("c.h5", "run", head="knn")
    assert not any("in turn" in warning for warning in result["warnings"])
    assert result["baseline"]["val"]["top1"] >= 0.5


def test_a_recipe_finds_no_groups():
    write("{label}/{subject}/{retake}.png")
    assert mpcache.extract(ROOT, "c.h5", recipe="vtab", **FLAGS)["groups"] is None


def test_the_audit_finds_a_subject_whose_retakes_are_all_mislabelled():
    tiny.class_folders(ROOT, 30)
    for retake in range(8):
        tiny.save(tiny.picture(500 + retake, "red"), ROOT / f"blue/wrong/{retake}.png")
    mpcache.extract(ROOT, "c.h5", **FLAGS)
    suspects = mpcache.audit("c.h5")["suspects"]
    assert {one["path"] for one in suspects if one["score"] > 0.9} == {
        f"blue/wrong/{n}.png" for n in range(8)
    }
    shutil.move(ROOT / "blue/wrong", ROOT / "red/right")
    mpcache.extract(ROOT, "c.h5")
    assert mpcache.audit("c.h5", force=True)["suspects"] == []


def test_the_search_in_cells_finds_the_near_neighbours(monkeypatch):
    monkeypatch.setattr(linalg, "MOST_IMAGES", 100)
    random = torch.Generator().manual_seed(0)
    rows = torch.nn.functional.normalize(torch.randn(3000, 32, generator=random))
    queries = torch.nn.functional.normalize(rows + 0.05 * torch.randn(3000, 32, generator=random))
    assert sum(len(asking) * len(members) for asking, members in linalg._cells(queries, rows)) < 3000**2 / 3
    assert (linalg.most_similar(queries, rows, 5)[1][:, 0] == torch.arange(3000)).float().mean() > 0.99
