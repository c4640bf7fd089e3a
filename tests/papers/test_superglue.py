"""SuperGLUE's eight tasks, on made-up rows in the official format."""

import json
from pathlib import Path

import numpy as np
import pytest

import mpcache
from mpcache import MpcacheError
from mpcache.config.inputs import SourceConfig
from mpcache.papers.benchmarks import open_source


def answers(*labels):
    return [{"text": f"answer {'abcd'[n]}", "idx": n, "label": label} for n, label in enumerate(labels)]


def rows_of(task, word):
    """Two rows, which between them have every label."""
    passage = f"The Big Apple, Apple Inc. and Paris\n@highlight\n{word}"
    entities = [
        {"start": 0, "end": 12},
        {"start": 15, "end": 24},
        {"start": 30, "end": 34},
        {"start": 30, "end": 34},
    ]
    rows = {
        "BoolQ": [{"question": word, "passage": p, "label": p == "yes"} for p in ("yes", "no")],
        "CB": [{"premise": word, "hypothesis": name, "label": name} for name in ("entailment", "neutral")],
        "COPA": [
            {
                "premise": f"{word} {n}.",
                "choice1": "It rained.",
                "choice2": "It fell.",
                "question": kind,
                "label": n,
            }
            for n, kind in enumerate(("cause", "effect"))
        ],
        "MultiRC": [
            {
                "passage": {
                    "text": f"{word} {n}",
                    "questions": [{"question": "Why?", "answers": answers(*labels)}],
                }
            }
            for n, labels in enumerate([(1, 0, 1), (0, 1)])
        ],
        "ReCoRD": [
            {
                "passage": {"text": passage, "entities": entities},
                "qas": [{"query": "See @placeholder", "answers": [{"text": right}]}],
            }
            for right in ("Apple Inc.", "Paris")
        ],
        "RTE": [
            {"premise": word, "hypothesis": name, "label": name} for name in ("entailment", "not_entailment")
        ],
        "WiC": [
            {
                "word": "bank",
                "sentence1": word,
                "sentence2": s,
                "label": s == "same",
                "start1": 0,
                "start2": 0,
                "end1": 1,
                "end2": 1,
            }
            for s in ("same", "other")
        ],
        "WSC": [
            {
                "text": f"Ann told {word} that she won.",
                "target": {"span1_text": name, "span1_index": 0, "span2_text": "she", "span2_index": 4},
                "label": name == "Ann",
            }
            for name in ("Ann", word)
        ],
    }
    return [row | {"idx": number} for number, row in enumerate(rows[task])]


def written(task, name, words):
    (file := Path("glue", task, name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for word in words for row in rows_of(task, word)))
    return file


# The odds are those of the second class, for each pair in turn. The figures were worked out by hand.
CASES = {
    "BoolQ": (("w", "yes"), [1, 1], {"accuracy": 1 / 2}),
    "CB": (("w", "entailment"), [-1, 1], {"accuracy": 1}),
    "COPA": (("w 0 because", "It rained."), [-1, -2, 3, 2], {"accuracy": 1 / 2}),
    # Two of the three true answers are found, among four that are claimed: F1 = 2 * 2 / (3 + 4).
    "MultiRC": (("w 0", "Why? answer a"), [1, 1, -1, 1, 1], {"f1a": 4 / 7}),
    # "big apple" shares one of its two words with "apple inc", and the second question is right.
    "ReCoRD": (
        ("See The Big Apple", "The Big Apple, Apple Inc. and Paris. w"),
        [3, 2, 1, -3, -2, -1],
        {"f1": (1 / 2 + 1) / 2},
    ),
    "RTE": (("w", "entailment"), [1, -1], {"accuracy": 0}),
    "WiC": (("bank: w", "bank: same"), [1, -1], {"accuracy": 1}),
    "WSC": (("Ann told w that * she * won.", "she refers to Ann"), [-1, -1], {"accuracy": 1 / 2}),
}


@pytest.mark.parametrize("task", CASES)
def test_each_task_has_its_input_form_and_its_metric(task):
    first, odds, wanted = CASES[task]
    dataset = open_source(written(task, "val.jsonl", ["w"]), {}, is_text=True).read_texts(SourceConfig())
    assert dataset.texts[dataset.items[0].path] == first
    outcomes = dataset.task.outcomes(np.outer(odds, [0, 1.0]), dataset.targets(dataset.items))
    assert dataset.benchmark_metrics(dataset.items, outcomes, dataset.classes) == pytest.approx(
        wanted | {"score": max(wanted.values())}
    )


def test_the_recipe_runs_every_task_resumes_and_prints_the_table(bert, cli, shortcuts):
    for task in CASES:
        written(task, "train.jsonl", "abcdef")
        written(task, "val.jsonl", "xyz")
    command = [
        "probe",
        "glue",
        "-o",
        "out",
        "--recipe",
        "superglue",
        "--backbone",
        bert,
        "--tune",
        "e2vpt",
        "--epochs",
        1,
    ]
    result = cli(*command, "--json")
    scores = [row["metrics"]["test"]["score"] for row in result["results"]]
    assert result["metrics"]["test"]["score"] == pytest.approx(np.mean(scores))
    again = cli(*command)
    assert again.stderr.count("Keeping") == 8
    header, line = (line.split() for line in again.stdout.splitlines()[:2])
    assert header == ["model", *CASES, "mean"]
    assert line[-9:] == [f"{score:.1%}" for score in (*scores, np.mean(scores))]
    for row in result["results"]:
        scored = mpcache.evaluate(row["seeds"][0]["run"], f"glue/{row['dataset']}")
        assert scored["metrics"]["test"]["score"] == pytest.approx(row["metrics"]["test"]["score"])


def test_a_file_without_labels_can_only_be_predicted():
    rows = [{name: value for name, value in row.items() if name != "label"} for row in rows_of("COPA", "w")]
    Path("test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [item.path for item in open_source(Path("test.jsonl"), {}, is_text=True).read_texts(None).items][
        :2
    ] == [
        "test.jsonl:1/1",
        "test.jsonl:1/2",
    ]
    with pytest.raises(MpcacheError, match="labels are secret"):
        open_source(Path("test.jsonl"), {}, is_text=True).read_texts(SourceConfig())
