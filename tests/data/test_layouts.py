"""Folders as people really have them give the right dataset, or a message that says why not."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.config.inputs import SourceConfig
from mpcache.papers.benchmarks import open_images

ROOT = Path("data")


def write(*paths):
    for path in paths:
        tiny.save(tiny.picture(len(list(ROOT.rglob("*"))), size=(8, 8)), ROOT / path)


def table(name, *lines):
    (ROOT / name).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / name).write_text("\n".join(lines))


def read(source=ROOT, **options):
    return open_images(source, {}).read_for_training(SourceConfig.build(options))


def found(dataset):
    return {item.path: f"{item.label} {item.split}".strip() for item in dataset.items}


def test_extract_says_what_it_understood_before_it_computes(images, cli):
    told = cli("extract", images, *tiny.FLAGS).stderr.partition("Computing features")[0]
    for words in ("class folders in test, train, val", "36 train, 12 val, 15 test", "blue (21), green (21)"):
        assert words in told


@pytest.mark.parametrize("name", ["train.csv", "trainLabels.csv", "Training_set.csv", "labels/train.tsv"])
def test_a_kaggle_folder(name):
    write("train_images/1.jpg", "train_images/2.jpg", "test_images/1.jpg")
    table(name, "id,label", "1,cat", "2,dog")
    table("test.csv", "id", "1")
    table("sample_submission.csv", "id,label", "1,dog")
    assert found(dataset := read()) == {"train_images/1.jpg": "cat train", "train_images/2.jpg": "dog train"}
    assert "1 images are not in" in dataset.warnings[0]


def test_tables_for_each_split_and_class_folders_for_a_split_without_one():
    write("train/x/1.jpg", "train/x/2.jpg", "validation/1.jpg", "test/dog/1.jpg")
    table("train/metadata.csv", "file_name,label", "x/1.jpg,cat", "x/2.jpg,dog")
    table("validation/metadata.jsonl", json.dumps({"file_name": "1.jpg", "label": "dog"}))
    assert list(found(read()).values()) == ["cat train", "dog train", "dog val", "dog test"]


def test_one_table_for_all_keeps_the_split_folders():
    write("train/a/1.jpg", "test/a/2.jpg")
    table("birds.csv", "path,label", "train/a/1.jpg,cat", "test/a/2.jpg,dog")
    assert list(found(read()).values()) == ["cat train", "dog test"]
    assert "test/a/2.jpg is dog, not a. To read the folders, give --class-depth 1" in read().warnings[0]
    assert list(found(read(class_depth=1)).values()) == ["a test", "a train"]


def test_a_column_for_each_class():
    write("train/1.jpg", "train/2.jpg", "train/3.jpg", "valid/1.jpg")
    header = "filename, Unlabeled, cat, target"
    table("train/_classes.csv", header, "1.jpg, 0, 1, 0", "2.jpg, 0, 0, 1", "3.jpg, 1, 0, 0")
    table("valid/_classes.csv", header, "1.jpg, 0, 0, 1")
    assert list(found(read()).values()) == ["cat train", "target train", "target val"]
    table("valid/_classes.csv", header, "1.jpg, 0, 1, 1")
    with pytest.raises(
        MpcacheError, match=r"line 2: the image has the labels cat, target. Give --task multilabel"
    ):
        read()
    assert read(task="multilabel").items[-1].label == '["cat", "target"]'


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("metadata.csv", ["file_name,caption", "cat/1.jpg,A cat", "dog/2.jpg,A dog"]),
        ("out.csv", ["path,label,confidence", "cat/1.jpg,dog,0.9", "dog/2.jpg,dog,0.8"]),
        ("classes.csv", ["name,number", "cat,0"]),
        ("labels.json", ['{"0": "cat", "1": "dog"}']),
        ("labels_to_fix.csv", ["path,label", "cat/1.jpg,dog"]),
        ("classes.csv", ["id,label", "1,dog"]),
        ("~$labels.xlsx", ["locked"]),
        ("train.txt", ["cat/1.jpg 0", "dog/2.jpg 1"]),
    ],
)
def test_other_tables_leave_class_folders_alone(name, lines):
    write("cat/1.jpg", "dog/2.jpg", "dog/3.jpg")
    table(name, *lines)
    assert found(read()) == {"cat/1.jpg": "cat", "dog/2.jpg": "dog", "dog/3.jpg": "dog"}


def test_tables_that_cannot_be_used_are_named():
    write("images/1.jpg", "images/2.jpg")
    table("labels.csv", "id,breed", "1,pug", "2,collie")
    with pytest.raises(MpcacheError, match=r"labels\.csv has no label column.*--label-column"):
        read()
    assert read(label_column="breed").classes == ["collie", "pug"]
    table("labels_v2.csv", "id,breed", "1,boxer")
    with pytest.raises(MpcacheError, match=r"labels\.csv and labels_v2\.csv disagree about images/1\.jpg"):
        read(label_column="breed")


@pytest.mark.parametrize(
    "wanted",
    [
        {"training_set/cat/1.jpg": "cat train", "test_set/cat/1.jpg": "cat test"},
        {"seg_train/seg_train/cat/1.jpg": "cat train", "seg_test/seg_test/dog/1.jpg": "dog test"},
        {"pets/train/cat/1.jpg": "cat train", "pets/val/cat/1.jpg": "cat val"},
        {"batch_1/cat/1.jpg": "cat", "batch_2/cat/1.jpg": "cat", "batch_2/dog/1.jpg": "dog"},
        {
            "train/cat/images/1.jpg": "cat train",
            "train/dog/images/1.jpg": "dog train",
            "val/images/1.jpg": None,
        },
        {"train_station/1.jpg": "train_station", "test_tube/1.jpg": "test_tube", "photos/1.jpg": "photos"},
        {"cat/1.jpg": "cat", "dog/1.jpg": "dog", "test_images/1.jpg": None},
        {"asl_train/asl_train/A/1.jpg": "A train", "asl_test/asl_test/A_test.jpg": None},
    ],
)
def test_splits_and_batches_are_not_classes(wanted):
    write(*wanted)
    dataset = read()
    assert found(dataset) | dict.fromkeys(skip.path for skip in dataset.skipped) == wanted
    assert bool(dataset.warnings) == (None in wanted.values())


def test_masks_and_folds_do_not_pass_in_silence():
    write("ill/images/1.jpg", "ill/masks/1.jpg", "well/images/1.jpg")
    assert "--class-depth" in read().warnings[0]
    shutil.rmtree(ROOT)
    write(*(f"fold{n}/{split}/cat/1.jpg" for n in (1, 2) for split in ("train", "test")))
    with pytest.raises(MpcacheError, match="several sets of splits"):
        read()


@pytest.mark.parametrize(
    "folders", [("train_images", "test_images"), ("part1", "part2"), ("images", "masks")]
)
def test_such_folders_without_any_labels_are_refused(folders):
    write(*(f"{folder}/IMG_{number}.jpg" for folder in folders for number in range(3)))
    with pytest.raises(MpcacheError, match=r"no class folders.*label table"):
        read()


def test_batches_can_be_declared_classes():
    write("part1/1.jpg", "part2/1.jpg")
    assert read(class_depth=1).classes == ["part1", "part2"]


@pytest.mark.parametrize("pattern", ["train/{}.{}.jpg", "images/{}_{}.jpg", "{} ({}).jpg"])
def test_labels_in_file_names(pattern):
    write(*(pattern.format(name, number) for name in ("cat", "great_dane") for number in (1, 20)))
    if pattern.startswith("train"):
        write("test1/1.jpg")
    dataset = read()
    assert [item.label for item in dataset.items] == ["cat", "cat", "great_dane", "great_dane"]
    assert "from the file names" in dataset.warnings[0]


def test_a_validation_split_of_other_classes_is_replaced():
    tiny.class_folders(ROOT / "train", 5)
    write("val/0/1.jpg", "val/1/1.jpg")
    result = mpcache.extract(ROOT, "c.h5", **tiny.OPTIONS)
    assert (result["classes"], result["splits"]) == (list(tiny.COLOURS), {"train": 12, "val": 3})
    assert "shares no class" in result["warnings"][0]


def test_nested_classes_at_uneven_depths(cli):
    write(
        "train/Fruit/Apple/Gala/1.jpg",
        "train/Fruit/Apple/Fuji/1.jpg",
        "train/Fruit/Kiwi/1.jpg",
        "train/Milk/1.jpg",
    )
    table("train.txt", "train/Fruit/Kiwi/1.jpg, 7, 3", "train/Milk/1.jpg, 8, 4")
    result = cli("extract", ROOT, "-o", "c.h5", *tiny.FLAGS, "--json")
    assert result["classes"] == ["Fruit", "Milk"]
    assert "--class-depth last would give 4" in result["warnings"][0]
    assert read(class_depth=2).classes == ["Apple", "Kiwi", "Milk"]
    for flags in (["--class-depth", "last"], []):  # the cache remembers it
        result = cli("extract", ROOT, "-o", "c.h5", *flags, "--json")
        assert (result["classes"], result["extracted"]) == (["Fuji", "Gala", "Kiwi", "Milk"], 0)
        assert not any("--class-depth" in warning for warning in result["warnings"])
    assert [read(ROOT / "train.txt", label_column=n).classes for n in "23"] == [["7", "8"], ["3", "4"]]
    assert "takes a number from 1 on" in cli("extract", ROOT, "--class-depth", "0", status=1).stderr


def test_a_cache_keeps_its_reading_and_says_so(flat_images):
    old = shutil.copytree(tiny.REPOSITORY / "tests/fixtures/v1", Path("v1"))
    mpcache.extract(flat_images, "new.h5", **tiny.OPTIONS)
    for folder, cache in [(flat_images, "new.h5"), (old / "images", old / "cache.h5")]:
        assert not mpcache.extract(folder, cache)["warnings"]
        rows = (f"{path.relative_to(folder)},{n % 2}" for n, path in enumerate(folder.rglob("*.png")))
        (folder / "labels.csv").write_text("\n".join(["path,label", *rows]))
        result = mpcache.extract(folder, cache)
        assert result["classes"] == list(tiny.COLOURS)
        assert "would now be read as the label table labels.csv" in result["warnings"][0]
        assert mpcache.extract(folder, cache, force=True, **tiny.OPTIONS)["classes"] == ["0", "1"]
        (folder / "labels.csv").unlink()
        with pytest.raises(MpcacheError, match="by its tables, which no longer give any labels"):
            mpcache.extract(folder, cache)


def test_a_rare_class_gets_a_warning_unless_training_is_balanced(shortcuts):
    tiny.class_folders(ROOT, 20)
    write(*(f"rare/{number}.jpg" for number in range(4)))
    [warning] = mpcache.extract(ROOT, "c.h5", **tiny.OPTIONS)["warnings"]
    assert "rare (4). Add images, or train with --balance" in warning
    assert mpcache.probe("c.h5", "a", head="linear", refit=False)["warnings"] == [warning]
    assert not mpcache.probe("c.h5", "b", head="linear", refit=False, balance=True)["warnings"]


@pytest.mark.parametrize(
    ("name", "words"), [("a.tar.gz", "compressed tar"), ("a.arrow", "Arrow"), ("a.7z", "7-Zip")]
)
def test_an_unsupported_format_is_named(name, words):
    table(name, "\x1f")
    for source in (ROOT, ROOT / name):
        with pytest.raises(MpcacheError, match=words):
            read(source)
