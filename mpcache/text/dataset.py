"""A dataset whose items are texts, or pairs of them. An item's `path` is its file and line."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from mpcache.data.dataset import Dataset, Item
from mpcache.data.samples import content_hash
from mpcache.tasks.task import Figures

Text = tuple[str, ...]  # one text, or a pair
Measure = Callable[[list[Item], np.ndarray, list[str]], Figures]  # from items, their outcomes and the classes
EXCERPT = 300


@dataclass
class TextDataset(Dataset):
    noun: ClassVar[str] = "texts"

    texts: dict[str, Text] = field(default_factory=dict)  # by the items' paths
    columns: tuple[str, ...] = ()  # the names of a text's one or two parts
    measure: Measure | None = None  # a benchmark's own metric

    def own_figures(self, items: list[Item], outcomes: np.ndarray, classes: list[str]) -> Figures:
        return self.measure(items, outcomes, classes) if self.measure else {}

    def excerpt(self, item: Item) -> str:
        parts = (" ".join(part.split()) for part in self.texts[item.path])
        return " | ".join(part if len(part) <= EXCERPT else f"{part[:EXCERPT]}…" for part in parts)


def text_hash(text: Text) -> bytes:
    return content_hash("\0".join(text).encode())


def valid_text(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes. It becomes a question mark."""
    return text.encode(errors="replace").decode().strip()
