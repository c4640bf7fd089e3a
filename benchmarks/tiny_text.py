"""Tiny text encoders with random weights, and made-up texts, for the GPU check and the tests."""

import csv
import string
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from mpcache.runtime.devices import seeded

WIDTH = 32
LAYERS = 2


def checkpoint(folder: Path, kind: str) -> Path:
    """Each letter is a word of its vocabulary."""
    letters = list(string.ascii_lowercase)
    tokenizer: Any
    if kind == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{one}" for one in letters)]
        tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    else:
        words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *letters]
        tokenizer = transformers.RobertaTokenizer(vocab={word: n for n, word in enumerate(words)}, merges=[])
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(words),
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        intermediate_size=64,
        max_position_embeddings=130,
        type_vocab_size=2 if kind == "bert" else 1,
        initializer_range=0.2,
    )
    with seeded(0):
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write(table: Path, rows: Iterable[Sequence[object]]) -> Path:
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return table


def topics(folder: Path, train: int = 60, test: int = 30) -> Path:
    """Texts of 3 to 14 letters, whose class is the half of the alphabet that they come from."""
    random = np.random.default_rng(0)
    halves = {"early": list("abcdef"), "late": list("uvwxyz")}
    for name, count in {"train": train, "test": test}.items():
        labels = list(halves) * (count // 2)
        rows = [(" ".join(random.choice(halves[label], random.integers(3, 15))), label) for label in labels]
        write(folder / f"{name}.csv", [("text", "category"), *rows])
    return folder
