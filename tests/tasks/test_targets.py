"""Multi-label and regression targets, from the table to the ONNX file."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tiny
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import Ridge

import mpcache
from mpcache import MpcacheError
from mpcache.config.inputs import SourceConfig
from mpcache.data.dataset import Dataset, Item
from mpcache.model.matching import match_targets
from mpcache.tasks import MULTILABEL, REGRESSION

CHANNELS = ["blue", "green", "red"]
LEVELS = np.random.default_rng(0).uniform(0, 1, (90, 3)).round(3)
COLUMNS = {"multilabel": {}, "regression": {"label_column": "price,weight"}}
TRUTH = {
    "multilabel": LEVELS > 0.5,
    "regression": np.column_stack([20_000 + 5000 * LEVELS[:, 0], LEVELS[:, 1] / 100]),
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Plain colours, labelled by the channels that are bright, and by two numbers of unlike sizes."""
    root, rows = tmp_path_factory.mktemp("targets"), ["path,labels,price,weight,split"]
    for n, (levels, (price, weight)) in enumerate(zip(LEVELS, TRUTH["regression"], strict=True)):
        split = "train" if n < 50 else "val" if n < 70 else "test"
        tiny.save(
            Image.new("RGB", (8, 8), tuple(int(255 * v) for v in levels[::-1])), root / f"{split}/{n}.png"
        )
        rows.append(f"{split}/{n}.png,{';'.join(np.array(CHANNELS)[levels > 0.5])},{price},{weight},{split}")
    (root / "table.csv").write_text("\n".join(rows))
    for task, columns in COLUMNS.items():
        mpcache.extract(root / "table.csv", root / f"{task}.zarr", task=task, **columns, **tiny.OPTIONS)
    return root / "table.csv"


def predicted(model, table):
    rows = mpcache.predict(model, [table.parent / f"test/{n}.png" for n in range(70, 90)])["predictions"]
    if "values" in rows[0]:
        return np.array([[row["values"][name] for name in ("price", "weight")] for row in rows])
    assert all(set(row["labels"]) == {c for c, p in row["probabilities"].items() if p > 0.5} for row in rows)
    return tiny.probabilities({"predictions": rows})


@pytest.mark.parametrize("tune", [None, "lora"])
@pytest.mark.parametrize("head", ["linear", "mp", "attentive"])
@pytest.mark.parametrize("task", COLUMNS)
def test_they_learn_and_serve(task, head, tune, table, cli):
    options = {"head": head, "epochs": 10, "batch_size": 10, "lr": 1e-2, "device": "cpu", "precision": "fp32"}
    options |= {"width": 16, "groups": 2} if head == "mp" else {}
    if tune:
        options |= {"task": task, "tune": tune, "mixup": 0.1, **COLUMNS[task], **tiny.OPTIONS}
    found = mpcache.probe(table if tune else table.with_name(f"{task}.zarr"), "run", **options)["metrics"][
        "test"
    ]
    answers, truth = predicted("run", table), TRUTH[task][70:]
    if task == "multilabel":
        assert 0.9 < found["map"] == pytest.approx(metrics.average_precision_score(truth, answers), abs=0.01)
    else:
        assert 0.7 < found["r2"] == pytest.approx(metrics.r2_score(truth, answers), abs=0.01)
        assert found["mae"] == pytest.approx(metrics.mean_absolute_error(truth, answers), rel=0.02)
    assert mpcache.evaluate("run", table)["metrics"]["test"] == pytest.approx(found, rel=0.02)
    if (head, tune) == ("linear", None):  # the graph's end depends on the task alone
        assert "largest difference" in cli("export-onnx", "run", "--device", "cpu").stdout
        np.testing.assert_allclose(predicted("run.onnx", table), answers, rtol=1e-2, atol=1e-5)
        session = onnxruntime.InferenceSession("run.onnx", providers=["CPUExecutionProvider"])
        names = ["values"] if task == "regression" else ["logits", "probabilities"]
        assert [output.name for output in session.get_outputs()] == names


def test_linear_regression_equals_scikit_learns(table):
    cache = table.with_name("regression.zarr")
    penalty = mpcache.probe(cache, "run", head="linear")["choices"]["penalty"]
    rows = {int(Path(path).stem): row for path, row in tiny.features(cache, "summary").items()}
    summaries, truth = np.array([rows[n] for n in range(90)], float), TRUTH["regression"]
    wanted = Ridge(penalty).fit(summaries[:50], truth[:50]).predict(summaries[70:])
    assert (np.abs(predicted("run", table) - wanted) / truth.std(0)).max() < 0.02


@pytest.mark.parametrize(("task", "figure"), [("multilabel", "mAP"), ("regression", "MAE")])
def test_the_commands_and_the_heads_that_refuse(task, figure, table, cache, cli):
    own = table.with_name(f"{task}.zarr")
    result = cli("compare", own, "-o", "out", "--epochs", 2)
    assert f"test {figure}" in result.stdout
    assert "knn is left out" in result.stderr
    assert "These can: linear, mp, attentive" in cli("probe", own, "--head", "ridge", status=1).stderr
    assert figure in cli("eval", "out/mp", own).stdout
    assert figure in cli("info", "out/mp").stdout
    assert task in cli("info", own).stdout
    assert len(cli("predict", "out/mp", table.parent / "test").stdout.splitlines()) >= 20
    assert "classification targets" in cli("eval", "out/mp", cache, status=1).stderr


def labels_read(table, text, task, **options):
    name = "t.jsonl" if text.startswith("{") else "t.csv"
    Path(name).write_text(re.sub(r"\b[AB]\b", lambda found: f"train/{'AB'.index(found[0])}.png", text))
    mpcache.extract(name, "c.h5", root=table.parent, task=task, val_fraction=0, **options, **tiny.OPTIONS)
    return [json.loads(label) for _, label in sorted(tiny.column(Path("c.h5"), "label").items()) if label]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("path,labels\nA,cat;dog\nB,dog", {}),
        ("path;labels\nA; dog , cat \nB;dog,", {}),
        ("path,labels\nA,cat|dog|cat\nB,dog", {}),
        ("path,labels\nA,\"['cat', 'dog']\"\nB,['dog']", {}),
        ("path,labels\nA,['cat' 'dog']\nB,['dog']", {}),
        ("path;labels\nA;('cat', 'dog')\nB;('dog',)", {}),
        ("path;labels\nA;{'cat', 'dog'}\nB;frozenset({'dog'})", {}),
        ("path;labels\nA;{cat,dog}\nB;{dog}", {}),
        ("path;labels\nA;[np.str_('cat'), np.str_('dog')]\nB;(np.str_('dog'),)", {}),
        ('path,labels\nA,"c(""cat"", ""dog"")"\nB,dog', {}),
        ("path,label\nA,cat\nB,dog\nA,dog", {}),
        ("path,labels\nA,cat dog\nB,dog", {"label_separator": " "}),
        ('{"path": "A", "labels": ["cat", "dog"]}\n{"path": "B", "labels": ["dog"]}', {}),
        ("path,cat,dog\nA,1,1\nB,0,1", {"label_column": "cat,dog"}),
        ("path;cat;dog\nA;TRUE;Yes\nB;FALSE;1.0", {"label_column": "Cat, Dog"}),
        ("path,cat,dog\nA,1.00,1e+00\nB,0.00e+00,1", {"label_column": "cat,dog"}),
        ("path,cat,dog\nA,x,x\nB,,x", {"label_column": "cat,dog"}),
    ],
)
def test_several_labels_as_people_save_them(text, options, table):
    assert labels_read(table, text, "multilabel", **options) == [["cat", "dog"], ["dog"]]


@pytest.mark.parametrize(
    "text",
    [
        "path,target\nA,1250\nB,-0.5",
        "path;target\nA;1250,0\nB;\N{MINUS SIGN}0,5",
        "path,target\nA, 1.25E+3\nB,-.5\ntrain/2.png,nan",
        '{"path": "A", "target": 1250}\n{"path": "B", "target": -0.5}\n'
        '{"path": "train/2.png", "target": null}',
    ],
)
def test_numbers_as_people_save_them(text, table):
    assert labels_read(table, text, "regression") == [[1250], [-0.5]]


@pytest.mark.parametrize(
    ("task", "text", "message"),
    [
        ("multilabel", "path,labels\nA,cat dog\nB,dog", "--label-separator"),
        ("multilabel", "path,labels\nA,cat;dog\nB,dog|cow", "--label-separator"),
        ("multilabel", "path,labels\nA,[1 0 1]\nB,[0 0 1]", "zeros and ones"),
        ("multilabel", "path,labels\nA,1\nB,0", "yes or no"),
        ("multilabel", "path,labels\nA,cat;dog\nB,Dog", "letter case"),
        ("regression", "path;target\nA;1,250\nB;3", "line 2"),
        ("regression", "path;target\nA;1.250,5\nB;3,5", "line 2"),
        ("regression", "path,target\nA,3\nB,12 kg", "line 3"),
        ("regression", "path,target\nA,3\nB,inf", "line 3"),
    ],
)
def test_what_is_ambiguous_is_refused(task, text, message, table):
    with pytest.raises(MpcacheError, match=message):
        labels_read(table, text, task)


@pytest.mark.parametrize("empty", ["[]", "()", "set()", "{}"])
def test_empty_collections_and_labels_in_brackets(empty, table):
    assert labels_read(table, f"path,labels\nA,(other)\nB,{empty}", "multilabel") == [["(other)"], []]


def test_a_target_that_float32_cannot_resolve_is_refused(table):
    labels_read(table, "path,target\nA,1700000070\nB,1700000165", "regression")
    with pytest.raises(MpcacheError, match="Subtract a constant"):
        mpcache.probe("c.h5")


def test_label_columns_add_up_and_a_forgotten_one_is_named(table, cli):
    rows = (f"test/{n}.png,{','.join(map(str, TRUTH['multilabel'][n]))}" for n in range(70, 90))
    Path("t.csv").write_text("\n".join(["path,blue,green,red", *rows]))
    mpcache.probe(table.with_name("multilabel.zarr"), "run", head="linear")
    command = ["eval", "run", "t.csv", "--root", table.parent, "--label-column", "blue,green"]
    assert "counts as wrong: red" in cli(*command).stderr
    found = cli(*command, "--label-column", "red", "--json")["metrics"]["test"]
    assert found == pytest.approx(mpcache.info("run")["metrics"]["test"])


@pytest.mark.parametrize("task", COLUMNS)
def test_they_train_on_all_tokens(task, table):
    mpcache.extract(table, "c.h5", task=task, **COLUMNS[task], **tiny.OPTIONS | {"img_size": 96})
    mpcache.probe("c.h5", "run", head="attentive", epochs=1)
    assert mpcache.info("run")["settings"]["train_tokens"] == mpcache.info("c.h5")["shape"]["tokens"] > 24


def test_a_regression_is_continued_in_its_own_units(table):
    mpcache.probe(table.with_name("regression.zarr"), "run", head="attentive", epochs=2)
    Path("few.csv").write_text("\n".join(table.read_text().splitlines()[:11]))
    options = COLUMNS["regression"] | tiny.OPTIONS | {"task": "regression", "root": table.parent}
    result = mpcache.probe("few.csv", "next", head="attentive", tune="lora", init="run", epochs=0, **options)
    np.testing.assert_allclose(predicted("next", table), predicted("run", table), rtol=1e-4)
    assert "was trained on 2 of the 2 val images" in result["warnings"][0]


def test_one_target_is_not_scored_against_another(table):
    for name in ("price", "weight"):
        mpcache.extract(table, f"{name}.h5", task="regression", label_column=name, **tiny.OPTIONS)
    mpcache.probe("price.h5", "run", head="linear")
    with pytest.raises(MpcacheError, match="lacks the model's targets price"):
        mpcache.evaluate("run", "weight.h5")


def test_a_balanced_brier_score_weighs_presence_as_much_as_absence():
    targets, sure_of_absence = np.array([[1.0], [0], [0], [0]]), np.full((4, 1), -50.0)
    found = [
        MULTILABEL.squared_errors(sure_of_absence, targets, balanced).mean() for balanced in (False, True)
    ]
    assert found == pytest.approx([1 / 4, 3 / 4])


def test_targets_with_like_names_keep_their_own_columns():
    dataset = Dataset(Path(), [Item("a.png", "[1, 2]", "test")], task=REGRESSION, quantities=["x-1", "x1"])
    assert match_targets(dataset, ["x1", "x-1"], SourceConfig())[0].tolist() == [[2, 1]]


@pytest.mark.parametrize("separator", [";", "\t", "|"])
def test_points_that_may_lie_between_thousands_are_refused(separator, table):
    with pytest.raises(MpcacheError, match=r"line 3: target is 1\.250, which is ambiguous.*--decimal-mark"):
        labels_read(table, "path;target\nA;950\nB;1.250".replace(";", separator), "regression")


@pytest.mark.parametrize(
    ("text", "mark", "wanted"),
    [
        ("path;target\nA;950\nB;12.500", ",", [950, 12_500]),
        ("path;target\nA;950\nB;12.500", ".", [950, 12.5]),
        ("path;target\nA;-1.250.000,5\nB;1,250", "comma", [-1_250_000.5, 1.25]),
        ('path,target\nA,"1,250.5"\nB,"1,250"', "point", [1250.5, 1250]),
        ("path;target\nA;0.950\nB;12.500", None, [0.95, 12.5]),
        ("path\ttarget\nA\t1.234\nB\t2.871", None, [1.234, 2.871]),
        ("path,target\nA,1.125\nB,12.500", None, [1.125, 12.5]),
        ('{"path": "A", "target": 1.250}\n{"path": "B", "target": "1.250"}', ",", [1.25, 1250]),
        ('{"path": "A", "target": 950}\n{"path": "B", "target": 1.250}', None, [950, 1.25]),
    ],
)
def test_the_decimal_mark_decides(text, mark, wanted, table):
    assert labels_read(table, text, "regression", decimal_mark=mark) == [[value] for value in wanted]


def test_another_column_does_not_settle_what_looks_like_thousands(table):
    with pytest.raises(MpcacheError, match=r"price is 1\.250, which is ambiguous"):
        labels_read(
            table, "path;price;score\nA;950;0.5\nB;1.250;0.7", "regression", label_column="price,score"
        )


def test_a_number_that_contradicts_the_decimal_mark_is_refused(table):
    with pytest.raises(MpcacheError, match=r"line 3: target is '1\.25'"):
        labels_read(table, "path;target\nA;950\nB;1.25", "regression", decimal_mark=",")


def test_each_target_has_its_own_figures(table, cli):
    result = mpcache.probe(table.with_name("regression.zarr"), "run", head="linear")
    errors = metrics.mean_absolute_error(
        TRUTH["regression"][70:], predicted("run", table), multioutput="raw_values"
    )
    for figures in (result, mpcache.evaluate("run", table)):
        found = {name: one["mae"] for name, one in figures["metrics_by_target"]["test"].items()}
        assert found == pytest.approx(dict(zip(("price", "weight"), errors, strict=True)), rel=0.02)
    assert re.search(r"weight +test +\d", cli("eval", "run", table).stdout)


@pytest.mark.parametrize("task", COLUMNS)
def test_their_predictions_as_csv(task, table):
    mpcache.probe(table.with_name(f"{task}.zarr"), "run", head="linear")
    wanted = mpcache.predict("run", table.parent / "test")["predictions"]
    for _ in range(2):
        mpcache.predict("run", table.parent / "test", "p.csv", force=True)
    for row, one in zip(csv.DictReader(Path("p.csv").read_text().splitlines()), wanted, strict=True):
        if task == "regression":
            assert {name: float(row[f"predicted_{name}"]) for name in one["values"]} == one["values"]
        else:
            assert row["labels"] == ";".join(one["labels"])
            assert float(row["confidence"]) == min(max(p, 1 - p) for p in one["probabilities"].values())


@pytest.mark.parametrize("task", COLUMNS)
def test_an_update_reads_the_table_as_before(task, table):
    cache = shutil.copytree(table.with_name(f"{task}.zarr"), Path("c.zarr"))
    before = tiny.column(cache, "label")
    assert mpcache.extract(table, cache)["extracted"] == 0
    assert tiny.column(cache, "label") == before
