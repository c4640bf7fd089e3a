"""The eight tasks of SuperGLUE (Wang et al., 2019), from their official JSON Lines files.

Each example becomes a pair of texts with a class. Where an example has several candidate answers, each
becomes a pair of its own, which is true or false.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mpcache.data.columns import TextColumns
from mpcache.data.dataset import Item
from mpcache.data.records import JsonNumber
from mpcache.data.table_rows import open_tables
from mpcache.errors import MpcacheError
from mpcache.specs import SUPERGLUE_TASKS, Json
from mpcache.text import superglue_metrics as metrics
from mpcache.text.dataset import TextDataset, text_hash, valid_text

TRAINING, REPORTED = "train.jsonl", "val.jsonl"
TRUTHS = {"true": metrics.TRUE, "1": metrics.TRUE, "false": metrics.FALSE, "0": metrics.FALSE}
CONNECTIVES = {"cause": "because", "effect": "so"}


class Pair(NamedTuple):
    first: str
    second: str
    label: str | None  # None in the official test files
    group: str = ""  # pairs that share a passage stay in one split
    candidate: metrics.Candidate | None = None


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
        yield Pair(premise, choice, label, row["premise"], metrics.Candidate("", choice, right))


def _multirc(row: Json) -> Iterator[Pair]:
    passage = row["passage"]["text"]
    for question in row["passage"]["questions"]:
        for answer in question["answers"]:
            yield Pair(
                passage, f"{question['question']} {answer['text']}", _truth(answer.get("label")), passage
            )


def _record(row: Json) -> Iterator[Pair]:
    passage = row["passage"]["text"]
    entities = [passage[int(one["start"]) : int(one["end"]) + 1] for one in row["passage"]["entities"]]
    for number, question in enumerate(row["qas"]):
        right = [answer["text"] for answer in question.get("answers", [])]
        for entity in dict.fromkeys(entities):
            yield Pair(
                question["query"].replace("@placeholder", entity),
                passage.replace("\n@highlight\n", ". "),
                _truth(entity in right if right else None),
                passage,
                metrics.Candidate(str(number), entity, right),
            )


def _wic(row: Json) -> Iterator[Pair]:
    first, second = (f"{row['word']}: {row[name]}" for name in ("sentence1", "sentence2"))
    yield Pair(first, second, _truth(row.get("label")))


def _wsc(row: Json) -> Iterator[Pair]:
    words, target = row["text"].split(" "), row["target"]
    stated = int(target["span2_index"])
    # In a few official rows, the index is off by one.
    near = (
        n for n in (stated, stated + 1, stated - 1) if n < len(words) and target["span2_text"] in words[n]
    )
    index = next(near, stated)
    words[index] = f"* {words[index]} *"
    claim = f"{target['span2_text']} refers to {target['span1_text']}"
    yield Pair(" ".join(words), claim, _truth(row.get("label")), row["text"])


class Form(NamedTuple):
    keys: set[str]  # which its rows have, beside `idx`
    pairs: Callable[[Json], Iterator[Pair]]
    measure: Callable[..., Json]


FORMS = (
    Form({"question", "passage"}, _boolq, metrics.accuracy),
    Form({"premise", "hypothesis"}, _entailment, metrics.accuracy),  # CB and RTE
    Form({"premise", "question", "choice1", "choice2"}, _copa, metrics.choice_accuracy),
    Form({"passage"}, _multirc, metrics.answer_f1),
    Form({"passage", "qas"}, _record, metrics.token_f1),
    Form({"word", "sentence1", "sentence2", "start1", "start2", "end1", "end2"}, _wic, metrics.accuracy),
    Form({"text", "target"}, _wsc, metrics.accuracy),
)


def form_of(file: Path) -> Form | None:
    """Recognise a task by the keys of the file's first row."""
    if file.suffix.lower() != ".jsonl" or not file.is_file():
        return None
    _, row = next(_rows(file), (0, {}))
    keys = row.keys() - {"label", "version", "source"}
    # A plain table may well have the columns text and target, or a premise with a numbered class.
    is_official = isinstance(row.get("target", {}), dict) and not (
        "hypothesis" in row and isinstance(row.get("label"), JsonNumber)
    )
    return next((form for form in FORMS if keys == form.keys | {"idx"} and is_official), None)


def is_superglue(path: Path) -> bool:
    """Whether this is a task's file or folder, or a folder of tasks."""
    return bool(tasks_in(path) or form_of(path / TRAINING) if path.is_dir() else form_of(path))


def tasks_in(folder: Path) -> list[Path]:
    """The folders of tasks inside this one, in the order of the paper's table."""
    found = {path.parent.name.lower(): path.parent for path in folder.glob(f"*/{TRAINING}")}
    return [found[name.lower()] for name in SUPERGLUE_TASKS if name.lower() in found]


def read_superglue(source: Path, with_labels: bool) -> TextDataset | None:
    """Read a task's folder, or one of its files. Return None if the source is neither."""
    files = {source / TRAINING: "train", source / REPORTED: "test"} if source.is_dir() else {source: ""}
    if not (form := form_of(next(iter(files)))):
        return None
    layout = f"SuperGLUE, with {REPORTED} as the test split" if source.is_dir() else "a SuperGLUE file"
    dataset, candidates = TextDataset(source, [], layout=layout, columns=("text", "text_pair")), {}
    for file, split in files.items():
        if not file.is_file():
            raise MpcacheError(f"{source} lacks {file.name}, on which the task is scored.")
        for line, row in _rows(file):
            pairs = _pairs_of(row, form, f"{file}, line {line}")
            for number, pair in enumerate(pairs, 1):
                key = f"{file.name}:{line}" + (f"/{number}" if len(pairs) > 1 else "")
                if with_labels and pair.label is None:
                    raise MpcacheError(
                        f"{file}, line {line} has no label. The test labels are secret: use {REPORTED}."
                    )
                dataset.texts[key] = text = (pair.first, pair.second)
                group = text_hash((pair.group,)).hex()[:16] if pair.group else ""
                dataset.items.append(
                    Item(key, str(pair.label) * with_labels, split, group, content=text_hash(text))
                )
                if pair.candidate:
                    candidates[key] = pair.candidate._replace(
                        question=f"{file.name}:{line}/{pair.candidate.question}"
                    )
    dataset.measure = partial(form.measure, candidates) if candidates else form.measure
    return dataset


def _rows(file: Path) -> Iterator[tuple[int, Json]]:
    with open_tables(file, TextColumns()) as [table]:
        yield from table.rows()


def _pairs_of(row: Json, form: Form, where: str) -> list[Pair]:
    try:
        return [
            pair._replace(
                first=valid_text(pair.first), second=valid_text(pair.second), group=valid_text(pair.group)
            )
            for pair in form.pairs(row)
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise MpcacheError(
            f"{where} is not in SuperGLUE's format ({type(error).__name__}: {error})."
        ) from None
