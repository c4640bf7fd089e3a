"""From a folder without labels to a trained head, in rounds."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import tiny
from PIL import Image, ImageEnhance

import mpcache
from mpcache import MpcacheError

pytestmark = pytest.mark.usefixtures("shortcuts")


@pytest.fixture
def pool():
    """The class of each image is at the start of its name."""
    for number in range(150):
        colour = list(tiny.COLOURS)[number % 3]
        tiny.save(tiny.picture(number, colour), Path(f"inbox/{colour}{number}.png"))
    mpcache.extract("inbox", "c.zarr", unlabelled=True, **tiny.OPTIONS)
    return Path("c.zarr")


def truth(path):
    return Path(path).stem.rstrip("0123456789")


def read(table):
    with open(table, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write(rows, table, **dialect):
    with open(table, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return table


def label_a_round(cache, count, label=truth):
    result = mpcache.suggest(cache, n=count)
    write([row | {"label": label(row["path"])} for row in read(result["table"])], result["table"])
    assert mpcache.extract(result["table"], cache, **tiny.ON_CPU)["extracted"] == 0
    return result


def counts(cache):
    facts = mpcache.info(cache)
    assert facts["unused_rows"] == 0
    return facts["labelled"], facts["unlabelled"]


def test_rounds_add_up_and_only_random_picks_are_held_out(pool, cli):
    first = label_a_round(pool, 30)
    assert {image["suggested"] for image in first["images"]} == {None}
    second = label_a_round(pool, 30)
    assert all(image["suggested"] == truth(image["path"]) for image in second["images"])
    assert counts(pool) == (60, 90)
    at_random = {image["path"] for image in first["images"] + second["images"] if image["random"]}
    held_out = {path for path, split in tiny.column(pool, "split").items() if split == "val"}
    assert len(at_random) == 12
    assert held_out == at_random
    assert mpcache.compact(pool)["removed_rows"] == 0
    assert "90 without labels" in cli("info", pool).stdout
    assert mpcache.probe(pool, "run", head="linear")["metrics"]["val"]["top1"] == 1
    assert len(mpcache.predict("run", pool)["predictions"]) == 150
    growth = cli("suggest", pool, "-n", 5, "--json")["growth"]
    assert [(point["labels"], point["top1"], point["images"]) for point in growth][-1] == (60, 1, 12)
    assert [point["labels"] for point in growth] == [15, 30, 60]


def test_the_estimate_is_not_fooled_by_labels_that_mean_nothing(pool):
    random = np.random.default_rng(0)
    label_a_round(pool, 120, label=lambda _: random.choice(list("abcd")))
    assert mpcache.suggest(pool, n=1)["growth"][-1]["top1"] < 0.55


def test_a_guess_never_becomes_a_label(pool):
    label_a_round(pool, 20)
    table = mpcache.suggest(pool, n=10)["table"]
    with pytest.raises(MpcacheError, match="no image with a label"):
        mpcache.extract(table, pool)
    rows = read(table)
    assert all(row["suggested"] and not row["label"] for row in rows)
    rows[0]["label"] = "violet"
    mpcache.extract(write(rows, table), pool)
    assert counts(pool) == (21, 129)


@pytest.mark.parametrize("name", ["semicolons.csv", "book.xlsx"])
def test_a_spreadsheet_may_save_the_table_anywhere(name, pool):
    label_a_round(pool, 10, label=lambda path: f"00{len(truth(path))}")
    rows = [row | {"label": len(truth(row["path"]))} for row in read(mpcache.suggest(pool, n=10)["table"])]
    table = Path("downloads", name)
    table.parent.mkdir()
    if table.suffix == ".csv":
        write(rows[::-1], table, delimiter=";")
    else:
        book = openpyxl.Workbook()
        for line in (rows[0], *(row.values() for row in rows)):
            book.active.append(list(line))
        book.save(table)
    mpcache.extract(table, pool)
    assert counts(pool) == (20, 130)
    assert mpcache.info(pool)["classes"] == ["003", "004", "005"]
    assert sum(tiny.column(pool, "chosen").values()) == 16


def test_the_labels_outlive_new_images_a_move_and_an_audit(pool):
    label_a_round(pool, 20)
    Path("inbox").rename("moved")
    tiny.save(tiny.picture(999), Path("moved/red999.png"))
    assert mpcache.extract("moved", pool, **tiny.ON_CPU)["extracted"] == 1
    assert counts(pool) == (20, 131)
    chosen = tiny.column(pool, "chosen")
    mpcache.extract(mpcache.audit(pool)["table"], pool)
    assert tiny.column(pool, "chosen") == chosen
    mpcache.extract("moved", pool)
    assert counts(pool) == (20, 131)


def test_a_table_of_ones_own_keeps_the_other_images(pool):
    names = sorted(path.name for path in Path("inbox").iterdir())[::5]
    for count in (30, 20):
        write([{"file": f"inbox/{name}", "class": truth(name)} for name in names[:count]], "mine.csv")
        mpcache.extract("mine.csv", pool)
        assert counts(pool) == (count, 150 - count)
    tiny.save(tiny.picture(999), Path("inbox/red999.png"))
    mpcache.extract("inbox", pool, **tiny.ON_CPU)
    assert counts(pool) == (20, 131)
    label_a_round(pool, 10)
    assert counts(pool) == (30, 121)


def test_images_that_are_elsewhere_stay_in_the_pool(pool):
    result = mpcache.suggest(pool, n=10)
    Path("few").mkdir()
    for image in result["images"]:
        shutil.copy(Path("inbox", image["path"]), "few")
    shutil.rmtree("inbox")
    write([row | {"label": truth(row["path"])} for row in read(result["table"])], "labels.csv")
    mpcache.extract("labels.csv", pool, root="few")
    assert counts(pool) == (10, 140)
    assert len(mpcache.suggest(pool, n=10)["images"]) == 10


def test_a_source_may_mark_images_as_not_labelled(flat_images):
    for number in range(12):
        tiny.save(tiny.picture(500 + number), flat_images / f"to_label/red{number}.png")
    result = mpcache.extract(flat_images, "c.h5", strict=True, **tiny.OPTIONS)
    assert (result["unlabelled"], result["skipped"]) == (12, [])
    label_a_round("c.h5", 5)
    mpcache.extract(flat_images, "c.h5")
    assert counts("c.h5") == (35, 7)
    label_a_round("c.h5", 100)
    with pytest.raises(MpcacheError, match="has a label"):
        mpcache.suggest("c.h5")


def test_images_in_memory_keep_their_features():
    images = [tiny.picture(number, list(tiny.COLOURS)[number % 3]) for number in range(30)]
    mpcache.extract(images, "c.zarr", unlabelled=True, **tiny.OPTIONS)
    some = [(image, number % 3) for number, image in enumerate(images)][12:]
    mpcache.extract(some, "c.zarr", unlabelled=False)
    assert counts("c.zarr") == (18, 12)


def subject(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 200, (4, 4, 3), np.uint8)).resize((64, 64))


@pytest.mark.parametrize("is_named", [False, True])
def test_no_label_is_spent_on_a_retake(is_named):
    """Retakes are known by their looks, or else by a column."""
    rows = []
    for number in range(200):
        take = ImageEnhance.Brightness(subject(number // 4)).enhance(1 + 0.02 * (number % 4))
        path = tiny.save(subject(number) if is_named else take, Path(f"inbox/{number}.png"))
        rows.append(
            {
                "path": path,
                "label": "ab"[number // 4] if number < 8 else "",
                "patient": number // 4 if is_named else "",
            }
        )
    mpcache.extract(write(rows, "all.csv"), "c.zarr", **tiny.OPTIONS)
    result = mpcache.suggest("c.zarr", n=50)
    assert len(result["images"]) == 50
    [retakes] = map(int, re.findall(r"the last (\d+) images seem to be retakes", result["warnings"][0]))
    assert retakes == 2 if is_named else retakes < 10
    subjects = [int(Path(image["path"]).stem) // 4 for image in result["images"][:-retakes]]
    assert len({0, 1, *subjects}) == 2 + len(subjects)


def test_a_rare_class_is_found_sooner_than_by_chance():
    for number in range(200):
        colour = "blue" if number < 4 else ["red", "green"][number % 2]
        tiny.save(tiny.picture(number, colour), Path(f"inbox/{colour}{number}.png"))
    mpcache.extract("inbox", "c.zarr", unlabelled=True, **tiny.OPTIONS)
    for seed in range(3):  # each would have one chance in seven
        images = mpcache.suggest("c.zarr", f"out{seed}", n=8, seed=seed)["images"]
        assert "blue" in {truth(image["path"]) for image in images}


def test_a_filled_table_is_never_replaced(pool):
    result = mpcache.suggest(pool, n=5)
    write([row | {"label": "red"} for row in read(result["table"])], result["table"])
    with pytest.raises(MpcacheError, match=r"changes to labels\.csv"):
        mpcache.suggest(pool, n=5, force=True)


def labels_by_content(cache):
    contents = tiny.features(Path(cache), "rows/content")
    return {
        contents[path].tobytes(): label for path, label in tiny.column(Path(cache), "label").items() if label
    }


def test_labels_follow_their_pictures_and_not_their_names(pool, caplog):
    label_a_round(pool, 20)
    before = labels_by_content(pool)
    files = sorted(Path("inbox").iterdir())
    contents = [file.read_bytes() for file in files]
    for file, content in zip(files, contents[1:] + contents[:1], strict=True):
        file.write_bytes(content)
    mpcache.extract("inbox", pool)
    assert labels_by_content(pool) == before
    labelled = next(path for path, label in tiny.column(pool, "label").items() if label)
    tiny.save(tiny.picture(999), Path("inbox", labelled))
    mpcache.extract("inbox", pool, **tiny.ON_CPU)
    assert labels_by_content(pool).items() < before.items()
    assert "1 images have lost their label" in caplog.text


def test_an_old_audit_keeps_later_rounds_and_their_random_picks_are_held_out(pool):
    label_a_round(pool, 20)
    table = mpcache.audit(pool)["table"]
    label_a_round(pool, 20)
    mpcache.extract(
        write(
            [row for row in read(table) if row["split"] == "val"]
            + [row for row in read(table) if row["split"] == "train"][1:],
            table,
        ),
        pool,
    )
    assert counts(pool) == (39, 111)
    label_a_round(pool, 20)
    assert mpcache.info(pool)["splits"]["val"] == 12


def test_moved_and_deleted_files_views_and_a_second_folder(pool):
    first = label_a_round(pool, 20)
    Path("inbox/done").mkdir()
    for image in first["images"]:
        Path("inbox", image["path"]).rename(Path("inbox/done", image["path"]))
    rows = read(mpcache.suggest(pool, n=10)["table"])
    renamed = [
        {"File name": row["path"], "Class": truth(row["path"]), "Picked": row["picked"]} for row in rows
    ]
    mpcache.extract(write(renamed, "renamed.csv"), pool)
    with pytest.raises(MpcacheError, match="only the cache has their labels"):
        mpcache.extract("renamed.csv", pool, views=1, **tiny.ON_CPU)
    assert mpcache.info(pool)["labelled"] == 30
    Path("inbox", next(path for path, label in tiny.column(pool, "label").items() if not label)).unlink()
    mpcache.extract("inbox", pool, **tiny.ON_CPU)
    tiny.save(tiny.picture(999), Path("more/red999.png"))
    assert mpcache.extract("more", pool, unlabelled=True, **tiny.ON_CPU)["unlabelled"] == 120
    assert (mpcache.info(pool)["labelled"], sum(tiny.column(pool, "chosen").values())) == (30, 24)


def test_unlabelled_test_images_are_never_picked(flat_images):
    files = sorted(flat_images.rglob("*.png"))
    splits = ["train", "train", "test"] * 10
    rows = [
        {"path": file, "label": "" if number % 3 else file.parent.name, "split": splits[number]}
        for number, file in enumerate(files)
    ]
    mpcache.extract(write(rows, "all.csv"), "c.zarr", **tiny.OPTIONS)
    assert {Path(image["path"]) for image in mpcache.suggest("c.zarr")["images"]} == set(files[1::3])
