"""From labels, which are always text, to the arrays that a model learns.

With several labels an image, or for regression, the text is a JSON list of names or of numbers.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mpcache.specs import CLASSIFICATION, MULTILABEL

UNKNOWN_CLASS = -1  # indices at or below this are classes that the model lacks; they count as wrong


class Targets(NamedTuple):
    task: str
    names: list[str]  # of a model's outputs

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        """Class indices, each unknown name with a negative one of its own; or float32 [images, names]."""
        index = {name: position for position, name in enumerate(self.names)}
        if self.task == CLASSIFICATION:
            index |= {name: UNKNOWN_CLASS - n for n, name in enumerate(sorted(set(labels) - index.keys()))}
            return np.array([index[label] for label in labels], np.int64)
        encoded = np.zeros((len(labels), len(self.names)), np.float32)
        for row, label in zip(encoded, labels, strict=True):
            if self.task == MULTILABEL:
                row[[index[name] for name in json.loads(label)]] = 1
            else:
                row[:] = json.loads(label)
        return encoded


def names_in(task: str, label: str) -> list[str]:
    """The classes of one image."""
    return [label] if task == CLASSIFICATION else json.loads(label) if task == MULTILABEL else []


def label_of(task: str, names: Iterable[str]) -> str:
    return json.dumps(sorted(set(names)), ensure_ascii=False) if task == MULTILABEL else next(iter(names))


def strata(task: str, labels: Sequence[str]) -> list[str]:
    """What a carved split keeps in proportion: each image's rarest class."""
    classes = [names_in(task, label) for label in labels]
    counts = Counter(name for names in classes for name in names)
    return [min(names, key=counts.__getitem__, default="") for names in classes]
