"""Texts as the model's input, with the tokenizers library alone. This needs no torch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from mpcache.errors import import_extra
from mpcache.text.dataset import Text

AT_A_TIME = 1024


class Tokenised:
    """Texts' token ids, without padding."""

    def __init__(self, tokenizer_json: str, texts: Sequence[Text]) -> None:
        tokenizer, self._pad_id = _parsed(tokenizer_json)
        self.max_length = tokenizer.truncation["max_length"]
        self._ids, self.truncated = [], 0
        for start in range(0, len(texts), AT_A_TIME):
            inputs = [text if len(text) == 2 else text[0] for text in texts[start : start + AT_A_TIME]]
            encodings = tokenizer.encode_batch(inputs)
            self._ids += [np.array(encoding.ids, np.int32) for encoding in encodings]
            self.truncated += sum(bool(encoding.overflowing) for encoding in encodings)
        self.lengths = np.array([len(ids) for ids in self._ids], int)

    def batch(self, rows: Sequence[int] | np.ndarray, length: int | None = None) -> np.ndarray:
        """Return int64 [texts, 2, length]: the ids and the mask. The default length is the longest."""
        inputs = np.zeros((len(rows), 2, length or self.lengths[rows].max(initial=0)), np.int64)
        inputs[:, 0] = self._pad_id
        for padded, row in zip(inputs, rows, strict=True):
            padded[0, : self.lengths[row]], padded[1, : self.lengths[row]] = self._ids[row], 1
        return inputs


@lru_cache(maxsize=4)
def _parsed(tokenizer_json: str) -> tuple[Any, int]:
    """Return the tokenizer with its padding off, and the id that pads. Parsing is slow."""
    tokenizer = import_extra("tokenizers", "text", "Text").Tokenizer.from_str(tokenizer_json)
    pad_id = tokenizer.padding["pad_id"]
    tokenizer.no_padding()
    return tokenizer, pad_id


def truncation_warnings(truncated: int, texts: int, max_length: int) -> list[str]:
    if not truncated:
        return []
    return [
        f"{truncated:,} of the {texts:,} texts were truncated to {max_length} tokens (probe's --max-length)."
    ]
