"""Tiny text encoders with random weights, and made-up texts."""

import csv
import string

import numpy as np
import torch
import transformers

WIDTH, LAYERS = 32, 2
ON_CPU = {"device": "cpu", "precision": "fp32"}


def checkpoint(folder, kind):
    """Each letter is a word of its vocabulary."""
    letters = list(string.ascii_lowercase)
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
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write(table, rows):
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return table


def topics(folder, train=60, test=30):
    """Texts of 3 to 14 letters, whose class is the half of the alphabet that they come from."""
    random, halves = np.random.default_rng(0), {"early": list("abcdef"), "late": list("uvwxyz")}
    for name, count in {"train": train, "test": test}.items():
        labels = list(halves) * (count // 2)
        rows = [(" ".join(random.choice(halves[label], random.integers(3, 15))), label) for label in labels]
        write(folder / f"{name}.csv", [("text", "category"), *rows])
    return folder
