"""The eight tasks of SuperGLUE (Wang et al., 2019), from their official JSON Lines files.

Each example becomes a pair of texts with a class. Where an example has several candidate answers, each
becomes a pair of its own, which is true or false.
"""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpcache.data.dataset import Item, TextDataset, text_hash, valid_text
from mpcache.data.tables.columns import JsonNumber, TextColumns
from mpcache.data.tables.reading import open_tables
from mpcache.errors import MpcacheError
from mpcache.specs import SUPERGLUE_TASKS, Json
from mpcache.tasks.task import Metrics

FALSE = "false"
TRUE = "true"
PUNCTUATION = str.maketrans("", "", string.punctuation)
TRAINING = "train.jsonl"
REPORTED = "val.jsonl"
TRUTHS = {"true": TRUE, "1": TRUE, "false": FALSE, "0": FALSE}
CONNECTIVES = {"cause": "because", "effect": "so"}


class Candidate(NamedTuple):
    question: str  # the candidates of one question share this
    answer: str
    right_answers: list[str]


def accuracy(items: list[Item], outcomes: np.ndarray, classes: list[str]) -> Metrics:
    return _named("accuracy", np.mean(outcomes["place"] == 0))


def answer_f1(items: list[Item], outcomes: np.ndarray, classes: list[str]) -> Metrics:
    """MultiRC's F1a: the F1 of `true`, over the answers of all questions together."""
    said = _odds_of_true(outcomes, classes) > 0
    wanted = np.array([item.label == TRUE for item in items])
    return _named("f1a", 2 * (said & wanted).sum() / max(1, said.sum() + wanted.sum()))


def choice_accuracy(
    candidates: dict[str, Candidate], items: list[Item], outcomes: np.ndarray, classes: list[str]
) -> Metrics:
    """COPA's accuracy: how often the likelier of the two choices is the right one."""
    chosen = _chosen(candidates, items, _odds_of_true(outcomes, classes))
    return _named("accuracy", np.mean([answer in right for _, answer, right in chosen]))


def token_f1(
    candidates: dict[str, Candidate], items: list[Item], outcomes: np.ndarray, classes: list[str]
) -> Metrics:
    """ReCoRD's F1: the overlap in words of the likeliest entity with the closest right answer."""
    chosen = _chosen(candidates, items, _odds_of_true(outcomes, classes))
    overlaps = [max(_overlap(answer, right) for right in rights) for _, answer, rights in chosen]
    return _named("f1", np.mean(overlaps))


def _named(name: str, value: np.floating) -> Metrics:
    return {name: float(value), "score": float(value)}


def _odds_of_true(outcomes: np.ndarray, classes: list[str]) -> np.ndarray:
    if classes != [FALSE, TRUE]:
        raise MpcacheError(f"This task needs a model whose classes are {FALSE} and {TRUE}.")
    return outcomes["margin"]


def _chosen(candidates: dict[str, Candidate], items: list[Item], odds: np.ndarray) -> list[Candidate]:
    """The likeliest candidate of each question. Ties go by the alphabet, whatever the order of the items."""
    ranked = sorted(zip(odds.tolist(), (candidates[item.path] for item in items), strict=True))
    return list({candidate.question: candidate for _, candidate in ranked}.values())


def _overlap(answer: str, right: str) -> float:
    ours = _words(answer)
    theirs = _words(right)
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def _words(text: str) -> Counter[str]:
    """As in SQuAD's evaluation: in lower case, and without punctuation or articles."""
    return Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(PUNCTUATION)).split())


class Pair(NamedTuple):
    first: str
    second: str
    label: str | None  # None in the official test files
    group: str = ""  # pairs that share a passage stay in one split
    candidate: Candidate | None = None


def _truth(label: object) -> str | None:
    return None if label is None else TRUTHS[str(label).lower()]


def _boolq(row: Json) -> Iterator[Pair]:
    yield Pair(row["question"], row["passage"], _truth(row.get("label")))


def _entailment(row: Json) -> Iterator[Pair]:
    yield Pair(row["premise"], row["hypothesis"], row.get("label"))


def _copa(row: Json) -> Iterator[Pair]:
    premise = f"{row['premise'].rstrip('. ')} {CONNECTIVES[row['question']]}"
    choices = row["choice1"], row["choice2"]
    right = [choices[int(row["label"])]] if "label" in row else []
    for choice in choices:
        label = _truth(choice in right if right else None)
        yield Pair(premise, choice, label, row["premise"], Candidate("", choice, right))


def _multirc(row: Json) -> Iterator[Pair]:
    passage = row["passage"]["text"]
    for question in row["passage"]["questions"]:
        for answer in question["answers"]:
            claim = f"{question['question']} {answer['text']}"
            yield Pair(passage, claim, _truth(answer.get("label")), passage)


def _record(row: Json) -> Iterator[Pair]:
    passage = row["passage"]["text"]
    entities = [passage[int(span["start"]) : int(span["end"]) + 1] for span in row["passage"]["entities"]]
    text = passage.replace("\n@highlight\n", ". ")
    for number, question in enumerate(row["qas"]):
        right = [answer["text"] for answer in question.get("answers", [])]
        for entity in dict.fromkeys(entities):
            claim = question["query"].replace("@placeholder", entity)
            label = _truth(entity in right if right else None)
            yield Pair(claim, text, label, passage, Candidate(str(number), entity, right))


def _wic(row: Json) -> Iterator[Pair]:
    first, second = (f"{row['word']}: {row[name]}" for name in ("sentence1", "sentence2"))
    yield Pair(first, second, _truth(row.get("label")))


def _wsc(row: Json) -> Iterator[Pair]:
    words = row["text"].split(" ")
    target = row["target"]
    stated = int(target["span2_index"])
    # In a few official rows, the index is off by one.
    near = [n for n in (stated, stated + 1, stated - 1) if n < len(words)]
    index = next((n for n in near if target["span2_text"] in words[n]), stated)
    words[index] = f"* {words[index]} *"
    claim = f"{target['span2_text']} refers to {target['span1_text']}"
    yield Pair(" ".join(words), claim, _truth(row.get("label")), row["text"])


class Form(NamedTuple):
    keys: set[str]  # which its rows have, beside `idx`
    pairs: Callable[[Json], Iterator[Pair]]
    measure: Callable[..., Json]


FORMS = (
    Form({"question", "passage"}, _boolq, accuracy),
    Form({"premise", "hypothesis"}, _entailment, accuracy),  # CB and RTE
    Form({"premise", "question", "choice1", "choice2"}, _copa, choice_accuracy),
    Form({"passage"}, _multirc, answer_f1),
    Form({"passage", "qas"}, _record, token_f1),
    Form({"word", "sentence1", "sentence2", "start1", "start2", "end1", "end2"}, _wic, accuracy),
    Form({"text", "target"}, _wsc, accuracy),
)


def find_form(file: Path) -> Form | None:
    """Recognise a task by the keys of the file's first row."""
    if file.suffix.lower() != ".jsonl" or not file.is_file():
        return None
    _, row = next(_rows(file), (0, {}))
    keys = row.keys() - {"label", "version", "source"}
    # A plain table may well have the columns text and target, or a premise with a numbered class.
    has_numbered_class = "hypothesis" in row and isinstance(row.get("label"), JsonNumber)
    is_official = isinstance(row.get("target", {}), dict) and not has_numbered_class
    return next((form for form in FORMS if keys == form.keys | {"idx"} and is_official), None)


def is_superglue(path: Path) -> bool:
    """Whether this is a task's file or folder, or a folder of tasks."""
    return bool(tasks_in(path) or find_form(path / TRAINING) if path.is_dir() else find_form(path))


def tasks_in(folder: Path) -> list[Path]:
    """The folders of tasks inside this one, in the order of the paper's table."""
    found = {path.parent.name.lower(): path.parent for path in folder.glob(f"*/{TRAINING}")}
    return [found[name.lower()] for name in SUPERGLUE_TASKS if name.lower() in found]


def read_superglue(source: Path, with_labels: bool) -> TextDataset | None:
    """Read a task's folder, or one of its files. Return None if the source is neither."""
    files = {source / TRAINING: "train", source / REPORTED: "test"} if source.is_dir() else {source: ""}
    form = find_form(next(iter(files)))
    if not form:
        return None
    layout = f"SuperGLUE, with {REPORTED} as the test split" if source.is_dir() else "a SuperGLUE file"
    dataset = TextDataset(source, [], layout=layout, columns=("text", "text_pair"))
    candidates = {}
    for file, split in files.items():
        if not file.is_file():
            raise MpcacheError(f"{source} lacks {file.name}, on which the task is scored.")
        for line, row in _rows(file):
            pairs = _read_pairs(row, form, f"{file}, line {line}")
            for number, pair in enumerate(pairs, 1):
                key = f"{file.name}:{line}" + (f"/{number}" if len(pairs) > 1 else "")
                if with_labels and pair.label is None:
                    raise MpcacheError(
                        f"{file}, line {line} has no label. The test labels are secret: use {REPORTED}."
                    )
                dataset.texts[key] = (pair.first, pair.second)
                label = str(pair.label) if with_labels else ""
                group = text_hash((pair.group,)).hex()[:16] if pair.group else ""
                dataset.items.append(Item(key, label, split, group, content=text_hash(dataset.texts[key])))
                if pair.candidate:
                    question = f"{file.name}:{line}/{pair.candidate.question}"
                    candidates[key] = pair.candidate._replace(question=question)
    dataset.measure = partial(form.measure, candidates) if candidates else form.measure
    return dataset


def _rows(file: Path) -> Iterator[tuple[int, Json]]:
    with open_tables(file, TextColumns()) as [table]:
        yield from table.rows()


def _read_pairs(row: Json, form: Form, where: str) -> list[Pair]:
    try:
        return [
            Pair(valid_text(first), valid_text(second), label, valid_text(group), candidate)
            for first, second, label, group, candidate in form.pairs(row)
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise MpcacheError(
            f"{where} is not in SuperGLUE's format ({type(error).__name__}: {error})."
        ) from None
