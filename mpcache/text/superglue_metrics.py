"""SuperGLUE's metrics. Each is given under its own name, and again as `score`, which all tasks share."""

import re
import string
from collections import Counter
from typing import NamedTuple

import numpy as np

from mpcache.data.dataset import Item
from mpcache.errors import MpcacheError
from mpcache.tasks.task import Figures

FALSE, TRUE = "false", "true"
PUNCTUATION = str.maketrans("", "", string.punctuation)


class Candidate(NamedTuple):
    question: str  # the candidates of one question share this
    answer: str
    right_answers: list[str]


def accuracy(items: list[Item], outcomes: np.ndarray, classes: list[str]) -> Figures:
    return _named("accuracy", np.mean(outcomes["place"] == 0))


def answer_f1(items: list[Item], outcomes: np.ndarray, classes: list[str]) -> Figures:
    """MultiRC's F1a: the F1 of `true`, over the answers of all questions together."""
    said, wanted = _odds_of_true(outcomes, classes) > 0, np.array([item.label == TRUE for item in items])
    return _named("f1a", 2 * (said & wanted).sum() / max(1, said.sum() + wanted.sum()))


def choice_accuracy(
    candidates: dict[str, Candidate], items: list[Item], outcomes: np.ndarray, classes: list[str]
) -> Figures:
    """COPA's accuracy: how often the likelier of the two choices is the right one."""
    chosen = _chosen(candidates, items, _odds_of_true(outcomes, classes))
    return _named("accuracy", np.mean([one.answer in one.right_answers for one in chosen]))


def token_f1(
    candidates: dict[str, Candidate], items: list[Item], outcomes: np.ndarray, classes: list[str]
) -> Figures:
    """ReCoRD's F1: the overlap in words of the likeliest entity with the closest right answer."""
    chosen = _chosen(candidates, items, _odds_of_true(outcomes, classes))
    return _named(
        "f1", np.mean([max(_overlap(one.answer, right) for right in one.right_answers) for one in chosen])
    )


def _named(name: str, value: np.floating) -> Figures:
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
    ours, theirs = _words(answer), _words(right)
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def _words(text: str) -> Counter[str]:
    """As in SQuAD's evaluation: in lower case, and without punctuation or articles."""
    return Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(PUNCTUATION)).split())
