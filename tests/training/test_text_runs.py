"""Training, exporting and using models of text."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pandas
import pytest
import tiny
from tiny import ON_CPU
from tokenizers import Tokenizer

import mpcache
from benchmarks.tiny_text import topics, write
from mpcache import MpcacheError


def test_prompts_learn_what_the_frozen_probe_cannot(bert, shortcuts):
    """The class says whether exactly one of two letters is there, which no sum of the words' effects can."""
    random, rows = np.random.default_rng(0), [("text", "label", "split")]
    for number in range(1400):
        has = random.integers(2, size=2)
        words = [*random.choice(list("klmnop"), 4), "ac"[has[0]], "bd"[has[1]]]
        rows.append((" ".join(random.permutation(words)), has.sum() % 2, "test" if number < 400 else "train"))
    table, options = write(Path("xor.csv"), rows), {"backbone": bert, **ON_CPU}
    frozen = mpcache.probe(table, "frozen", **options)["metrics"]["test"]["top1"]
    prompted = mpcache.probe(table, "prompted", tune="e2vpt", epochs=25, lr=0.05, **options)["metrics"][
        "test"
    ]["top1"]
    assert frozen < 0.65 < 0.9 < prompted


@pytest.mark.parametrize(
    ("encoder", "options"),
    [
        ("bert", {"samples": False}),
        ("roberta", {"tune": "e2vpt", "epochs": 30, "prune_tokens": 0.5, "prune_segments": 0.25}),
        ("bert", {"tune": "p-tuning-v2", "epochs": 30, "accumulate": 2}),
    ],
)
def test_a_run_and_its_file_agree(encoder, options, request, cli):
    source = topics(Path("topics"))
    result = mpcache.probe(source, "run", backbone=request.getfixturevalue(encoder), **options, **ON_CPU)
    assert (result["head"], result["truncated"]) == ("linear", 0)
    assert result["metrics"]["test"]["top1"] > 0.8
    pruned_tokens = result["pruning"] and result["pruning"]["tokens"]
    assert pruned_tokens == (5 if "prune_tokens" in options else None)
    assert "30 test texts" in Path("run/report.html").read_text()
    assert (
        "TABLE" in cli("export-onnx", "run", "-o", "m.onnx", "--novelty", "--serve", "--device", "cpu").stdout
    )
    of_run, of_file = (
        mpcache.predict(model, source / "test.csv", device="cpu") for model in ("run", "m.onnx")
    )
    np.testing.assert_allclose(tiny.probabilities(of_file), tiny.probabilities(of_run), atol=1e-4)
    texts = [row["text"] for row in csv.DictReader((source / "test.csv").read_text().splitlines())]
    assert [(one["path"], one["text"]) for one in of_file["predictions"]] == [
        (f"test.csv:{n}", text) for n, text in enumerate(texts, 2)
    ]
    for model in ("run", "m.onnx"):
        assert mpcache.evaluate(model, source, device="cpu")["metrics"]["test"] == pytest.approx(
            result["metrics"]["test"]
        )
        assert f"text of up to {130 if encoder == 'bert' else 128} tokens" in cli("info", model).stdout
        [alone] = mpcache.load(model, device="cpu").predict(texts[0])
        assert alone["probabilities"] == pytest.approx(of_run["predictions"][0]["probabilities"], abs=1e-4)

    served = [list(row.values()) for row in runpy.run_path("serve.py")["TextClassifier"]("m.onnx")(texts)]
    np.testing.assert_allclose(served, tiny.probabilities(of_run), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"tune": "full"}, {"tune": "prompt-tuning"}, {"head": "mlp"}, {"optimiser": "sgd", "refit": True}],
)
def test_a_run_can_be_repeated_and_reloaded(bert, options, shortcuts, caplog):
    source = topics(Path("topics"))
    result = mpcache.probe(source, "run", backbone=bert, epochs=2, max_length=8, **options, **ON_CPU)
    lengths = [
        len(line.split())
        for name in ("train", "test")
        for line in (source / f"{name}.csv").read_text().splitlines()
    ]
    assert result["truncated"] == sum(length + 2 > 8 for length in lengths)
    assert f"{result['truncated']} of the 90 texts were truncated" in caplog.text
    assert mpcache.evaluate("run", source)["metrics"]["test"] == pytest.approx(result["metrics"]["test"])
    mpcache.probe(source, "again", recipe="run", device="cpu")
    assert tiny.same_weights("run", "again")


def test_a_stopped_training_resumes(bert, shortcuts):
    options = {"backbone": bert, "tune": "e2vpt", "epochs": 3, **ON_CPU}
    mpcache.probe(source := topics(Path("topics")), "whole", **options)
    with tiny.stopped_after_a_save():
        mpcache.probe(source, "resumed", **options)
    mpcache.probe(source, "resumed", **options)
    assert tiny.same_weights("whole", "resumed")


def test_pairs_and_other_tasks(bert, cli):
    rows = [(f"a {'b ' * n}", "c\nd", n, "short;odd" if n % 2 else "even") for n in range(20)]
    table = write(Path("t.csv"), [("left", "right", "size", "tags"), *rows])
    flags = ["--text-column", "left", "--text-column", "right", "--backbone", bert]
    cli("probe", table, "-o", "sizes", "--task", "regression", "--label-column", "size", *flags)
    cli("probe", table, "-o", "tags", "--task", "multilabel", "--label-column", "tags", *flags)
    assert "20 test texts" in cli("eval", "sizes", table).stdout
    for _ in range(2):
        cli("predict", "tags", table, "-o", "p.csv", "--force")
    assert Path("p.csv").read_text().startswith('"path","labels","confidence","novelty","text","text_pair"')
    assert mpcache.load("sizes").predict([rows[3][:2]])[0]["values"] == pytest.approx(
        mpcache.predict("sizes", table)["predictions"][3]["values"], abs=1e-3
    )
    assert "takes pairs of texts" in cli("predict", "tags", topics(Path("topics")), status=1).stderr


def test_what_is_for_images_is_refused(bert, run, images):
    source = topics(Path("topics"))
    mpcache.probe(source, "text", backbone=bert)
    write(Path("t.csv"), [("title", "label"), *zip("abcdefgh", "xyxyxyxy", strict=True)])
    mpcache.probe("t.csv", "titles", backbone=bert, text_column="title")
    cases = {
        "read different inputs": lambda: mpcache.compare(["text", "titles"]),
        "a list of strings": lambda: mpcache.load("text").predict(pandas.read_csv("t.csv")),
        "text, which is not cached": lambda: mpcache.extract(source),
        "with `mpcache probe`": lambda: mpcache.fit(source / "train.csv"),
        "padding would change": lambda: mpcache.probe(source, head="mp"),
        "--tune lora is for images": lambda: mpcache.probe(source, tune="lora"),
        "--img-size is for images": lambda: mpcache.probe(source, img_size=64),
        "texts vary in length": lambda: mpcache.probe(source, tune="e2vpt", kv_strategy="B"),
        "at most 130 tokens": lambda: mpcache.probe(source, backbone=bert, max_length=200),
        "works on BERT": lambda: mpcache.probe(images, tune="p-tuning-v2", **tiny.OPTIONS),
        "--max-length is for text": lambda: mpcache.probe(images, max_length=64),
        "The model takes images": lambda: mpcache.predict(run, source),
        "no table of texts": lambda: mpcache.evaluate("text", images),
        "--int8 is for models of images": lambda: mpcache.export_onnx("text", int8=True),
        "--explain is for images": lambda: mpcache.predict("text", source, explain="why"),
    }
    for message, job in cases.items():
        with pytest.raises(MpcacheError, match=message):
            job()


def test_a_text_is_read_as_far_as_the_encoder_can(bert, shortcuts):
    """Only the last of its 128 letters tells the classes apart."""
    rows = [("k " * (127 - number // 2 % 3) + "az"[number % 2], "az"[number % 2]) for number in range(30)]
    mpcache.probe(write(Path("t.csv"), [("text", "label"), *rows]), "run", backbone=bert, **ON_CPU)
    first, second = mpcache.load("run").preprocess([text for text, _ in rows[:2]])
    assert np.flatnonzero(first[0] != second[0]).tolist() == [128]


@pytest.mark.parametrize("lengths", [(700, 700), (700, 701), (900, 5), (5, 900), (300, 70)])
def test_a_long_pair_is_cut_as_the_library_cuts_it(lengths, bert, shortcuts):
    rows = [(f"a {letter}", "b", letter) for letter in "cd" * 5]
    mpcache.probe(
        write(Path("t.csv"), [("text", "text_pair", "label"), *rows]), "run", backbone=bert, **ON_CPU
    )
    random = np.random.default_rng(0)
    pair = tuple(" ".join(random.choice(list("abcdef"), length)) for length in lengths)
    wanted = Tokenizer.from_file("run/tokenizer.json").encode(*pair).ids
    assert mpcache.load("run").preprocess([pair])[0, 0].tolist() == wanted
