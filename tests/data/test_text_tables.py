"""Tables of texts, as people save them."""

import json
from pathlib import Path

import pandas
import pyarrow.parquet
import pytest
import tiny

import mpcache
from mpcache import MpcacheError
from mpcache.config.inputs import SourceConfig
from mpcache.papers.benchmarks import open_source

ROWS = [('"Hi", she said; see cat.jpg', "a"), ("total", "b"), ("NA", "a"), ("mean people", "b")]
FRAME = pandas.DataFrame(ROWS, columns=["text", "label"])
CSV = FRAME.to_csv(index=False, lineterminator="\n")


def read(source):
    assert open_source(source, {}).is_text
    dataset = open_source(source, {}).read_texts(SourceConfig())
    return [(*dataset.texts[item.path], item.label) for item in dataset.items]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV),
        ("t.csv", "\ufeff" + CSV.replace("\n", "\r\n").replace("text,label", "Text , LABEL")),
        ("t.csv", "Our reviews\n\n" + CSV + ",\n\ntext,label\nTotal,4\n"),
        ("t.csv", FRAME.to_csv(sep=";")),
        ("t.csv", FRAME.to_csv(index_label="id")),
        ("t.tsv", FRAME.to_csv(sep="\t", index=False)),
        ("t.tsv", "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)),
        ("t.jsonl", FRAME.to_json(orient="records", lines=True) + "\n"),
        ("t.json", FRAME.to_json(orient="records", indent=2)),
    ],
)
def test_every_spelling_gives_the_same_texts(name, content):
    Path(name).write_bytes(content.encode())
    assert read(name) == ROWS


def test_workbooks_parquet_and_data_frames():
    FRAME.to_excel("t.xlsx", index=False)
    FRAME.to_parquet("t.parquet")
    assert read("t.xlsx") == read("t.parquet") == read(FRAME) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\none, two,a\n", "line 2: more cells"),
        ('text,label\n"one,a\ntwo,b\n', "line 2: .* quote"),
        ('text,label\n"one\nmore",a\n"two,b\n"three",a\n', "line 4: .* quote"),
        ("text,text,label\na,b,c\n", "two columns named text"),
        ("text,stars\none,5\n", "no label column"),
        ("text,label\n", "has no rows"),
        ("text,label\none,Yes\ntwo,yes\n", "letter case"),
    ],
)
def test_a_doubtful_table_is_refused(content, message):
    Path("t.csv").write_text(content)
    with pytest.raises(MpcacheError, match=message):
        open_source(Path("t.csv"), {}, is_text=True).read_texts(SourceConfig())


def test_a_folder_gives_splits_and_reports_what_it_skips():
    Path("train.csv").write_text('text,category\n"two\nlines",a\n,b\nthree,\n')
    Path("dev.jsonl").write_text(json.dumps({"text": "half \ud83d", "category": "a"}))
    Path("train_stats.json").write_text("{}")
    Path("val_predictions.csv").write_text("text,label\nguessed,a\n")
    Path("test.csv").write_text("text\nsecret\n")
    dataset = open_source(Path(), {}, is_text=True).read_texts(SourceConfig())
    assert {item.split: dataset.texts[item.path] for item in dataset.items} == {
        "train": ("two\nlines",),
        "val": ("half ?",),
    }
    assert [skip.path for skip in dataset.skipped] == ["train.csv:4", "train.csv:5"]
    assert dataset.warnings == ["test.csv is left out, since it has no label column."]


@pytest.mark.parametrize(
    "content", ["image,text,label\nx,hi,a", "photo,text,label\nx.png,hi,a", "id,text,label\n7,hi,a"]
)
def test_a_table_with_an_image_column_stays_a_table_of_images(content):
    for number in range(10):
        tiny.save(tiny.picture(0), Path(f"images/{number:03}.png"))
    Path("train.csv").write_text(content)
    assert not open_source("train.csv", {}).is_text
    assert open_source("train.csv", {"text_column": "text"}).is_text
    Path("train.csv").write_text(CSV)
    assert not open_source(".", {}).is_text


def test_a_table_with_a_root_is_evaluated_as_images(run):
    tiny.save(tiny.picture(0, "red"), Path("images/7.png"))
    Path("tables").mkdir()
    (table := Path("tables/test.csv")).write_text("id,text,label\n7,hi,red")
    options = {"root": Path("images").absolute(), "device": "cpu"}
    named = mpcache.evaluate(run, table, path_column="id", **options)
    assert mpcache.evaluate(run, table, **options)["metrics"] == named["metrics"]
    assert not open_source("train.csv", {"root": "images"}).is_text


def test_parquet_from_hugging_face_has_named_classes_and_secret_labels():
    names = {"info": {"features": {"label": {"names": ["bad", "good"]}}}}
    table = pyarrow.table(
        {"sentence": ["yes", "secret"], "label": [1, -1]}, metadata={"huggingface": json.dumps(names)}
    )
    pyarrow.parquet.write_table(table, "t.parquet")
    assert read("t.parquet") == [("yes", "good")]
