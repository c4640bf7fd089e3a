"""Texts as the model's input, with the tokenizers library alone. This needs no torch."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np

from mpcache.data.dataset import Text
from mpcache.errors import import_extra

TEXTS_AT_A_TIME = 1024


class Tokenised:
    """Texts' token ids, without padding."""

    def __init__(self, tokenizer_json: str, texts: Sequence[Text]) -> None:
        tokenizer, untruncated, self._pad_id = _parsed(tokenizer_json)
        self.max_length = tokenizer.truncation["max_length"]
        self._ids = []
        self.truncated = 0
        for start in range(0, len(texts), TEXTS_AT_A_TIME):
            batch = texts[start : start + TEXTS_AT_A_TIME]
            inputs = [self._shortened(text, untruncated) if len(text) == 2 else text[0] for text in batch]
            encodings = tokenizer.encode_batch(inputs)
            self._ids += [np.array(encoding.ids, np.int32) for encoding in encodings]
            self.truncated += sum(bool(encoding.overflowing) for encoding in encodings)
        self.lengths = np.array([len(ids) for ids in self._ids], int)

    def select(self, rows: Sequence[int]) -> Self:
        selection = copy.copy(self)
        selection._ids = [self._ids[row] for row in rows]
        selection.lengths = self.lengths[list(rows)]
        return selection

    def _shortened(self, pair: Text, untruncated: Any) -> Text:
        """Cut a long pair well past what is kept: the library builds every combination of the parts it drops.

        The longer text stays the longer, since that decides which one keeps an odd token.
        """
        if max(map(len, pair)) <= 2 * self.max_length:
            return pair
        first, second = (untruncated.encode(text, add_special_tokens=False) for text in pair)
        factors = (3, 2) if len(first) > len(second) else (2, 3)
        texts = []
        for text, encoding, factor in zip(pair, (first, second), factors, strict=True):
            span = encoding.token_to_chars(factor * self.max_length)
            texts.append(text[: span[1]] if span else text)
        return tuple(texts)

    def batch(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return int64 [texts, 2, length]: the ids and the mask, padded to the longest."""
        inputs = np.zeros((len(rows), 2, self.lengths[rows].max(initial=0)), np.int64)
        inputs[:, 0] = self._pad_id
        for padded, row in zip(inputs, rows, strict=True):
            padded[0, : self.lengths[row]] = self._ids[row]
            padded[1, : self.lengths[row]] = 1
        return inputs


@lru_cache(maxsize=4)
def _parsed(tokenizer_json: str) -> tuple[Any, Any, int]:
    """Return the tokenizer with its padding off, one that does not truncate either, and the id that pads."""
    tokenizer = import_extra("tokenizers", "text", "Text").Tokenizer.from_str(tokenizer_json)
    pad_id = tokenizer.padding["pad_id"]
    tokenizer.no_padding()
    untruncated = copy.copy(tokenizer)
    untruncated.no_truncation()
    return tokenizer, untruncated, pad_id


def truncation_warnings(truncated: int, texts: int, max_length: int) -> list[str]:
    if not truncated:
        return []
    return [
        f"{truncated:,} of the {texts:,} texts were truncated to {max_length} tokens (probe's --max-length)."
    ]
