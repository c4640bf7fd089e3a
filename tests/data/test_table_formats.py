"""Spreadsheets, JSON, Parquet and Label Studio's exports give the same dataset as a clean CSV file."""

import csv
import json
import sys
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import tiny

from mpcache import MpcacheError
from mpcache.config.inputs import SourceConfig
from mpcache.papers.benchmarks import open_images

WANTED = {"images/1.jpg": "7", "images/my 2.jpg": "big dog", "images/3.jpg": "007"}
ROWS = [{"image": path, "label": label} for path, label in WANTED.items()]


@pytest.fixture(autouse=True)
def _images(_in_scratch_folder):
    for path in WANTED:
        tiny.save(tiny.picture(0, size=(8, 8)), Path(path))


def labels(name, **options):
    return {item.path: item.label for item in open_images(name, {}).read(SourceConfig.build(options)).items}


def workbook(**sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")
    return book


def as_csv(*rows):
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


def test_an_untidy_workbook():
    rows = [
        ["My labels"],
        [],
        [None, "ID", "Label"],
        [None, 1, 7],
        [None, "my 2", "big dog "],
        [],
        [None, 3, "007"],
    ]
    workbook(notes=[["Read me", "first"]], labels=[*rows, [None, "Total", 3]])
    assert labels("t.xlsx") == WANTED


def test_merged_cells_and_sheets_for_each_split():
    header = ["path", "label"]
    book = workbook(
        Train=[header, ["images/1.jpg", "a"], ["images/3.jpg"]], Test=[header, ["images/my 2.jpg", "b"]]
    )
    book["Train"].merge_cells("B2:B3")
    book.save("t.xlsx")
    items = open_images("t.xlsx", {}).read(SourceConfig()).items
    assert [(item.label, item.split) for item in items] == [("a", "train"), ("a", "train"), ("b", "test")]
    workbook(old=[header, ["images/1.jpg", "a"]], new=[header, ["images/1.jpg", "b"]])
    with pytest.raises(MpcacheError, match="several sheets: old, new"):
        labels("t.xlsx")


def test_a_damaged_workbook_and_a_missing_extra(monkeypatch):
    Path("t.xlsx").write_bytes(b"PK\3\4 cut")
    with pytest.raises(MpcacheError, match="cannot be read as an Excel file"):
        labels("t.xlsx")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(MpcacheError, match=r"Excel.*pip install '\.\[excel\]'"):
        labels("t.xlsx")


@pytest.mark.parametrize("content", [ROWS, {"version": 1, "rows": ROWS}, WANTED, list(WANTED.items())])
@pytest.mark.parametrize("indent", [None, 2])
def test_json(content, indent):
    Path("t.json").write_text(json.dumps(content, indent=indent), encoding="utf-8-sig")
    assert labels("t.json") == WANTED


def test_a_parquet_table_of_paths():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "t.parquet")
    assert labels("t.parquet") == WANTED


@pytest.mark.parametrize(
    "address",
    [
        "/data/upload/1/0a1b2c3d-{}",
        "/data/local-files/?d=pets/images/{}",
        "https://example.org/a/{}?key=1",
        r"C:\x\{}",
    ],
)
def test_label_studios_csv_with_paths_of_another_machine(address):
    names = (Path(path).name.replace(" ", "%20") for path in WANTED)
    as_csv(["id", "image", "choice"], *zip("987", map(address.format, names), WANTED.values(), strict=True))
    assert labels("t.csv") == WANTED


def test_several_choices():
    as_csv(["image", "choice"], ["images/1.jpg", '{"choices": ["cat", "a, b"]}'], ["images/3.jpg", "big dog"])
    assert list(labels("t.csv", task="multilabel").values()) == ['["a, b", "cat"]', '["big dog"]']
    with pytest.raises(MpcacheError, match=r"line 2.*--task multilabel"):
        labels("t.csv")
    as_csv(["image", "label"], ["images/1.jpg", '[{"x": 1, "rectanglelabels": ["cat"]}]'])
    with pytest.raises(MpcacheError, match="such as a box"):
        labels("t.csv", task="multilabel")


def test_label_studios_full_json():
    def answer(label, **more):
        return {"result": [{"from_name": "choice", "type": "choices", "value": {"choices": [label]}}], **more}

    answers = [
        [answer("no", was_cancelled=True), answer("7")],
        [answer("big dog"), answer("big dog")],
        [answer("no"), answer("007", ground_truth=True)],
        [answer("one"), answer("other")],
        [],
    ]
    paths = [*WANTED, "images/4.jpg", "images/5.jpg"]
    tasks = [{"id": 1, "data": {"image": p}, "annotations": a} for p, a in zip(paths, answers, strict=True)]
    Path("t.json").write_text(json.dumps(tasks))
    assert labels("t.json") == WANTED


def test_a_name_is_matched_only_if_that_is_safe():
    tiny.save(tiny.picture(0), Path("masks/1.png"))
    as_csv(["id", "label"], [1, "a"], [3, "b"])
    with pytest.raises(MpcacheError, match=r"1 could be any of images/1\.jpg, masks/1\.png.*--root"):
        labels("t.csv")
    assert labels("t.csv", root="images") == {"1.jpg": "a", "3.jpg": "b"}
    as_csv(["path", "label"], ["/old/images/1.jpg", "a"], ["/old/masks/3.jpg", "b"])
    assert list(labels("t.csv")) == ["images/1.jpg", "/old/masks/3.jpg"]
    as_csv(["path", "label"], ["images/1.jpg", "a"], ["3.jpg", "b"])
    assert list(labels("t.csv")) == ["images/1.jpg", "3.jpg"]
