import json
import unicodedata
from collections import defaultdict

import pytest
import tiny

import mpcache
from mpcache import MpcacheError

ROWS = [
    ("img/a 1.png", "007", "train"),
    ("img/b.png", "NA", "train"),
    ("img/c.png", "null", "val"),
    ("img/d.png", "ice cream", "test"),
]


def lines(pattern, header=None):
    return "\n".join([*([header] if header else []), *(pattern.format(*row) for row in ROWS)]) + "\n"


CLEAN = lines("{},{},{}", "path,label,split")
SAVED_AS = {
    "clean.csv": CLEAN,
    "semicolons.csv": CLEAN.replace(",", ";"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "excel.CSV": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "title.csv": "Label, export of May,,\n,,\n" + CLEAN,
    "empty-rows.csv": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "spaces.csv": lines(' {} , "{}" ,\u00a0{} ', " File Name , CLASS , Set "),
    "backslashes.csv": CLEAN.replace("img/", ".\\img\\"),
    "split-names.csv": CLEAN.replace("train", "Training").replace(",val", ",VALIDATION"),
    "more-columns.csv": lines('9,{2},"two\nlines",x,{1},{0},', ",split,notes,category,label,image_path,"),
    "spaced.txt": lines('"{}"  "{}" {}', "path label split"),
    "ids.csv": CLEAN.replace(".png", "").replace("path", "image_id"),
    "joined.csv": CLEAN + CLEAN,
    "lines.jsonl": "\n".join(json.dumps({"file": p, "label": y, "split": s}) + "\n" for p, y, s in ROWS),
}
WITHOUT_SPLITS = {
    "list.txt": "# my images\n" + lines("{} {}"),
    "tabbed.txt": lines("{}\t{}"),
    "list-with-header.txt": lines("{}   {}", "path label"),
    "headless.csv": lines('"{}","{}"'),
}


@pytest.fixture(autouse=True)
def _pictures(tmp_path):
    for seed, (path, _, _) in enumerate(ROWS):
        tiny.save(tiny.picture(seed), tmp_path / "data" / path)


@pytest.fixture
def extract(tmp_path):
    def run(text, name="labels.csv", **options):
        (tmp_path / "data" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return mpcache.extract(tmp_path / "data" / name, "c.h5", **tiny.OPTIONS, **options)

    return run


@pytest.mark.parametrize("name", [*SAVED_AS, *WITHOUT_SPLITS])
def test_files_as_people_save_them(name, extract, tmp_path):
    result = extract((SAVED_AS | WITHOUT_SPLITS)[name], name)
    assert (result["images"], result["skipped"]) == (4, [])
    assert tiny.column(tmp_path / "c.h5", "label") == {path: label for path, label, _ in ROWS}
    if name in SAVED_AS:
        assert tiny.column(tmp_path / "c.h5", "split") == {path: split for path, _, split in ROWS}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (CLEAN.replace("label", "animal"), "no label column.*animal.*--label-column"),
        (CLEAN.replace("path,label,split", "a,b,c"), "no header"),
        (CLEAN.replace("label,split", "class,target"), "class, target could be the label column"),
        (CLEAN.replace("split", "label"), "could be the label column"),
        (CLEAN.replace("val", "holdout"), "line 4: unknown split 'holdout'"),
        (CLEAN.replace("val", ""), "line 4: the split is empty"),
        (CLEAN.replace("ice cream", "ice, cream"), "line 5: more cells"),
        (CLEAN.replace("NA", '"NA'), "line 3: a quote"),
        (CLEAN.replace("img/b.png", ""), "line 3: the path is empty"),
        (CLEAN.replace("img/", "elsewhere/"), "--root"),
        (CLEAN.replace("null", "na"), "only in letter case: NA / na"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (lines("{},{},{}"), "needs a header"),
        (lines("{} {} {}"), "needs a header"),
        (lines("{} {} {}", "path label split"), "line 2: more cells"),
        ("img/b.png 3 17\n", "needs a header"),
        ('{"path": "img/b.png", "label": ["a", "b"]}', "line 1: the label must be one value"),
        pytest.param("x" * 2_000_000, "the limit", id="endless-line"),
        pytest.param(
            "path,label\n" + "".join(f"a.png,{n}\n" for n in range(100_001)), "100,000 classes", id="ids"
        ),
    ],
)
def test_what_is_ambiguous_gets_a_message_with_the_cause(text, message, extract):
    with pytest.raises(MpcacheError, match=message):
        extract(text)


def test_columns_and_root_by_flag(tmp_path, cli):
    (tmp_path / "t.csv").write_text(lines("{0},{1},wrong,{2}", "where,animal,label,fold"))
    flags = ["--path-column", "where", "--label-column", "Animal", "--split-column", "fold", "--root", "data"]
    result = cli("extract", "t.csv", *flags, *tiny.FLAGS, "--json")
    assert result["classes"] == ["007", "NA", "ice cream", "null"]
    assert result["splits"] == {"train": 2, "val": 1, "test": 1}


def test_a_row_without_a_file_is_skipped_and_one_without_a_label_is_kept(extract):
    result = extract(CLEAN.replace("NA", "") + "img/z.png,007,train")
    assert [skip["path"] for skip in result["skipped"]] == ["img/z.png"]
    assert result["unlabelled"] == 1


def test_json_numbers_stay_as_written_and_sort_by_value(extract):
    text = "".join(
        f'{{"path": "{row[0]}", "label": {n}}}\n' for row, n in zip(ROWS, (10, 2, 1, 2), strict=True)
    )
    assert extract(text, "labels.jsonl")["classes"] == ["1", "2", "10"]


def test_spellings_of_one_label(extract, tmp_path, caplog):
    decomposed = unicodedata.normalize("NFD", "café")
    (tmp_path / "data/img/b.png").rename(tmp_path / f"data/img/{decomposed}.png")
    text = f"path,label\nimg/a 1.png,café\nimg/café.png,{decomposed}\nimg/c.png,Café\nimg/d.png,tea\n"
    result = extract(text, label_case="merge")
    assert (result["images"], result["classes"]) == (4, ["café", "tea"])
    assert "Unicode form" in caplog.text
    assert extract(text, label_case="keep")["classes"] == ["Café", "café", "tea"]


def test_a_group_never_straddles_a_held_out_split(extract, tmp_path):
    files = sorted(tiny.class_folders(tmp_path / "data/more", 30, 100).rglob("*.png"))
    rows = [f"{file},{file.parent.name},{'pP'[n % 2]}{n % 15}\n" for n, file in enumerate(files)]
    for count in (70, 90):
        result = extract("path,label,patient\n" + "".join(rows[:count]))
        sides, groups = defaultdict(set), tiny.column(tmp_path / "c.h5", "group")
        for path, split in tiny.column(tmp_path / "c.h5", "split").items():
            sides[groups[path].lower()].add(split)
        assert all(len(found) == 1 for found in sides.values())
        assert 0.1 < result["splits"]["val"] / count < 0.3


def test_slips_of_spreadsheets_and_a_single_group_are_reported(extract, caplog):
    text = "path,label,site\nimg/a 1.png,1,x\nimg/b.png,1,x\nimg/c.png,1.0,x\nimg/d.png,#N/A,x\n"
    result = extract(text)
    assert (result["classes"], result["images"], result["unlabelled"]) == (["1"], 4, 1)
    assert "#N/A means that there is no label" in result["warnings"][0]
    assert "--group-column none" in caplog.text


def test_a_group_across_given_splits_is_reported(extract):
    assert "p1 (train and test)" in extract(lines("{},x{},{},p1", "path,label,split,patient"))["warnings"][0]


def json_lines(labels):
    return "".join(f'{{"path": "{row[0]}", "label": {y}}}\n' for row, y in zip(ROWS, labels, strict=True))


def test_equal_json_numbers_are_one_class_and_nan_is_no_label(extract):
    result = extract(json_lines(["1", "1.0", "2e0", "NaN"]), "labels.jsonl")
    assert result["classes"] == ["1", "2"]
    assert result["unlabelled"] == 1
    # Runs of the first release have such classes, and must still match their tables.
    assert extract(json_lines(["1.0", "1.0", "2.0", '"NaN"']), "labels.jsonl")["classes"] == ["1.0", "2.0"]
    with pytest.raises(MpcacheError, match="line 2: label is infinite"):
        extract(json_lines(["1", "-Infinity", "1", "1"]), "labels.jsonl")


def test_equal_json_numbers_are_one_label_in_lists_and_one_group(extract, tmp_path):
    text = json_lines(
        ['[1, 2], "group": 7', '[1.0, NaN], "group": 7.0', '[2], "group": 8', '[2], "group": 8']
    )
    assert extract(text, "labels.jsonl", task="multilabel")["classes"] == ["1", "2"]
    assert set(tiny.column(tmp_path / "c.h5", "group").values()) == {"7", "8"}


@pytest.mark.parametrize("mark", ["\u200b", "\ufeff", "\u00ad", "\u200e", "\u2060"])
@pytest.mark.parametrize("name", ["clean.csv", "lines.jsonl"])
def test_invisible_characters_change_nothing(name, mark, extract, tmp_path):
    text = SAVED_AS[name]
    for word in ("label", "ice", "NA", "val", "b.png"):
        text = text.replace(word, word + mark, 1)
    assert extract(text, name)["skipped"] == []
    assert tiny.column(tmp_path / "c.h5", "label") == {path: label for path, label, _ in ROWS}
    assert tiny.column(tmp_path / "c.h5", "split") == {path: split for path, _, split in ROWS}


def test_a_joiner_stays_in_a_name_but_makes_no_second_class(extract):
    labels = json.dumps("cat"), json.dumps("cat\u200d"), *[json.dumps("a\u200cb")] * 2
    assert extract(json_lines(labels), "labels.jsonl")["classes"] == ["a\u200cb", "cat"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN + "Total,4,\n",
        CLEAN + "GRAND TOTAL:,,\n",
        CLEAN.replace("img/c", "train Total,2,\nimg/c"),
        lines("1,{},{},{}", "id,path,label,split") + "Summe,4,,\n",
        lines("{} {}") + "Total 4\n",
        lines("{},{}") + "Total,4\n",
    ],
)
def test_a_row_of_totals_is_left_out(text, extract, caplog):
    result = extract(text, strict=True)
    assert (result["images"], len(result["classes"])) == (4, 4)
    assert "row of totals" in caplog.text


def test_an_image_may_be_called_total(extract, tmp_path):
    tiny.save(tiny.picture(9), tmp_path / "data/total.png")
    assert extract(CLEAN + "total,NA,train\n")["images"] == 5


def test_a_class_may_be_called_average(extract):
    result = extract("label,path\nAverage,img\\b\nBelow average,img\\c\nAverage,img\\gone\n")
    assert (result["classes"], len(result["skipped"])) == (["Average", "Below average"], 1)
