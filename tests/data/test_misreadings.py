"""Sources that could be misread: they give the right dataset, or a refusal with the cause."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tiny
from PIL import Image

import mpcache
from mpcache import MpcacheError
from mpcache.config.inputs import SourceConfig
from mpcache.papers.benchmarks import open_images

PETS = {f"day{number % 2}/{number}.png": "cat" if number < 4 else "dog" for number in range(8)}
OF_FOLDERS = {f"{name}/{number}.png": name for name in ("cat", "dog") for number in range(4)}


def write(paths):
    for number, path in enumerate(paths):
        tiny.save(tiny.picture(number), Path("data", path))


def labels(source="data", **options):
    dataset = open_images(source, options).read_for_training(SourceConfig.build(options))
    return {item.path: item.label for item in dataset.items}


def png(seed):
    file = io.BytesIO()
    tiny.picture(seed).save(file, "PNG")
    return file.getvalue()


def tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def coco(**annotation):
    return json.dumps(
        {
            "images": [
                {"id": n, "file_name": path, "width": 45, "height": 38} for n, path in enumerate(PETS)
            ],
            "annotations": [{"image_id": n, "category_id": n // 4, **annotation} for n in range(8)],
            "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
        }
    )


def cvat(element):
    images = (f'<image name="{path}"><{element} label="{label}"/></image>' for path, label in PETS.items())
    return f"<annotations>{''.join(images)}</annotations>"


@pytest.mark.parametrize(
    ("name", "content"),
    [("annotations.xml", cvat("tag")), ("export.json", coco()), ("export.json", coco(bbox=[0, 0, 45, 38]))],
    ids=["cvat", "coco", "coco with whole boxes"],
)
def test_whole_image_annotations_win_over_the_folders(name, content):
    write(PETS)
    Path("data", name).write_text(content)
    assert labels() == labels(f"data/{name}") == PETS


@pytest.mark.parametrize(
    ("name", "content", "tool"),
    [
        ("annotations.xml", cvat("box"), "CVAT"),
        ("export.json", coco(bbox=[1, 1, 5, 5]), "COCO"),
        ("day0/0.xml", "<annotation><object><name>cat</name><pose/></object></annotation>", "Pascal VOC"),
        ("day0/0.txt", "0 0.5 0.5 0.2 0.2\n", "YOLO"),
        ("day0/0.json", '{"shapes": [{"label": "cat"}], "imagePath": "0.png"}', "LabelMe"),
    ],
    ids=["cvat", "coco", "voc", "yolo", "labelme"],
)
def test_other_annotations_are_refused_by_name(name, content, tool):
    write(PETS)
    Path("data", name).write_text(content)
    with pytest.raises(MpcacheError, match=tool):
        labels()
    assert set(labels(class_depth=1).values()) == {"day0", "day1"}


def test_a_table_with_another_value_in_each_row_holds_no_labels():
    write(OF_FOLDERS)
    Path("data/manifest.tsv").write_text(
        "".join(f"{path}\tdisk/{n}.raw\n" for n, path in enumerate(OF_FOLDERS))
    )
    assert labels() == OF_FOLDERS


def test_a_table_of_labels_that_cannot_be_read_is_not_passed_over():
    write(OF_FOLDERS)
    Path("data/metadata.json").write_text('{"broken": ')
    with pytest.raises(MpcacheError, match=r"metadata\.json.*--class-depth 1"):
        labels()


@pytest.mark.parametrize(
    "pattern",
    [
        "{folder}/{stem}_mask.png",
        "{folder}/masks/{stem}.png",
        "{folder}/{stem}Mask.png",
        "{folder}/{stem}.png_mask (1).png",
        "{folder}/masks/mask_{stem}.png",
        "SegmentationClass/{stem}.png",
    ],
)
def test_masks_are_not_photos(pattern):
    write(OF_FOLDERS)
    for path in map(Path, OF_FOLDERS):
        mask = Image.fromarray(255 * np.tri(38, 45, dtype=np.uint8))
        tiny.save(mask, Path("data", pattern.format(folder=path.parent, stem=path.stem)))
    assert labels() == OF_FOLDERS


def test_photos_of_people_in_masks_are_photos():
    paths = [*OF_FOLDERS, *(path.replace(".png", "_mask.png") for path in OF_FOLDERS)]
    write(paths)
    assert labels().keys() == set(paths)


@pytest.mark.parametrize(
    "name", ["no_label", "Unlabeled", "to label", "unsorted", "TODO", "Unlabelled photos"]
)
def test_not_labelled_yet_is_no_class(name):
    write([*OF_FOLDERS, f"{name}/0.png", f"{name}/1.png"])
    assert labels() == OF_FOLDERS


@pytest.mark.parametrize("missing", [pd.NA, pd.NaT, np.nan, None])
def test_a_missing_value_in_a_data_frame_is_no_class(missing):
    write(PETS)
    values = pd.Series([*list(PETS.values())[:-1], missing], dtype=object)
    frame = pd.DataFrame({"path": [f"data/{path}" for path in PETS], "label": values})
    assert sorted(labels(frame).values()) == ["cat"] * 4 + ["dog"] * 3


def test_lists_and_measurements_are_not_taken_for_classes():
    paths = [f"{number}.png" for number in range(30)]
    write(paths)
    columns = {"--task multilabel": ["a", "b", "a;b"] * 10, "--task regression": np.arange(30) / 4}
    for remedy, values in columns.items():
        pd.DataFrame({"path": paths, "label": values}).to_csv("data/t.csv", index=False)
        with pytest.raises(MpcacheError, match=remedy):
            labels("data/t.csv")
        assert len(labels("data/t.csv", task="classification")) == 30


@pytest.mark.parametrize("job", ["extract", "probe"])
@pytest.mark.parametrize("lost", [6, 10])
def test_a_class_that_is_mostly_unreadable_is_an_error(job, lost, flat_images):
    for path in sorted(flat_images.glob("red/*"))[:lost]:
        Image.new("RGBA", (40, 40)).save(path)  # wholly transparent
    with pytest.raises(MpcacheError, match=rf"cannot be read: red \({lost} of 10\)"):
        getattr(mpcache, job)(flat_images, **tiny.OPTIONS)


def test_one_image_in_each_class_is_named_as_the_cause():
    write(["cat/0.png", "dog/0.png"])
    with pytest.raises(MpcacheError, match="two images"):
        mpcache.fit("data", **tiny.OPTIONS)


def test_dots_in_the_names_of_a_shards_samples():
    members = []
    for number in range(6):
        members += [(f"img.v1.{number}.png", png(number)), (f"img.v1.{number}.cls", b"%d" % (number % 2))]
    Path("train-0.tar").write_bytes(tar(members))
    assert list(labels("train-0.tar").values()) == ["0", "1"] * 3


def test_both_halves_of_joined_tar_files_are_read():
    members = [(path, png(number)) for number, path in enumerate(OF_FOLDERS)]
    Path("both.tar").write_bytes(tar(members[:4]) + tar(members[4:]))
    assert labels("both.tar") == OF_FOLDERS


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_repeated_name_is_refused():
    members = [("cat/0.png", png(0)), ("dog/0.png", png(1)), ("cat/0.png", png(2))]
    Path("a.tar").write_bytes(tar(members))
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    write(["cat/0.png", "dog/0.png"])
    Path("data/a.json").write_text('{"cat/0.png": "cat", "dog/0.png": "dog", "cat/0.png": "dog"}')
    for source in ("a.tar", "a.zip", "data/a.json"):
        with pytest.raises(MpcacheError, match=r"cat/0\.png"):
            labels(source)


def test_the_encoding_of_a_zips_names_is_not_guessed():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("QQQ/0.png", png(0))
        archive.writestr("dog/0.png", png(1))
    Path("a.zip").write_bytes(Path("a.zip").read_bytes().replace(b"QQQ/", "кот/".encode("cp866")))
    with pytest.raises(MpcacheError, match="not UTF-8"):
        labels("a.zip")


def test_a_workbook_with_a_stray_cell_far_away_is_refused():
    book = openpyxl.Workbook()
    book.active.append(["path", "label"])
    book.active.cell(1_000_000, 60, "x")
    book.save("t.xlsx")
    with pytest.raises(MpcacheError, match="stray cell in row 1,000,000, column 60"):
        labels("t.xlsx")


def test_minus_one_beside_zero_and_one_is_a_class_only_if_the_task_is_named(shortcuts):
    paths = [f"{number}.png" for number in range(12)]
    write(paths)
    pd.DataFrame({"path": paths, "label": [-1, 0, 1] * 4}).to_csv("data/t.csv", index=False)
    with pytest.raises(MpcacheError, match="-1 may be a class"):
        labels("data/t.csv")
    mpcache.probe("data/t.csv", "run", head="knn", task="classification", **tiny.OPTIONS)
    assert mpcache.info("run")["classes"] == ["-1", "0", "1"]
    assert mpcache.evaluate("run", "data/t.csv")["splits"] == {"test": 12}


@pytest.mark.parametrize("cell", ["#NUM!", "\\N", "N/a", "(blank)", "???", "-"])
def test_what_programs_and_people_write_for_no_label(cell):
    write(PETS)
    pd.DataFrame({"path": list(PETS), "label": [*"AAABBB", cell, cell]}).to_csv("data/t.csv", index=False)
    assert list(labels("data/t.csv").values()) == list("AAABBB")


def test_a_class_of_flat_pictures_is_not_taken_for_masks():
    write(OF_FOLDERS)
    for number in range(4):
        tiny.save(Image.new("L", (40, 40), number), Path(f"data/shipping_label/{number}.png"))
    assert list(labels().values()).count("shipping_label") == 4


@pytest.mark.parametrize("archive", ["fox.tar", "cat/more.tar"])
def test_images_that_were_never_unpacked_are_not_passed_over(archive):
    write(OF_FOLDERS)
    Path("data/backup.tar").write_bytes(tar([(path, b"") for path in OF_FOLDERS]))
    assert labels() == OF_FOLDERS
    Path("data", archive).write_bytes(tar([("8.png", png(8)), ("9.png", png(9))]))
    with pytest.raises(MpcacheError, match=f"has images in {archive} that"):
        labels()
