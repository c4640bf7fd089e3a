"""The record that says a row was written: a checksum for each of its arrays, and a seal.

Both libraries read unwritten data as zeros, which is never a sealed record. Checksums are seeded by the
row's key, so another image's intact row fails them too.
"""

import numpy as np
import xxhash

from mpcache.cache.catalog import RowKey

SEAL = 0x6D706361


def checksum(key: RowKey, values: np.ndarray) -> int:
    content, view = key
    return xxhash.xxh3_64_intdigest(values.data, int.from_bytes(content[:8], "little") ^ view) & 0xFFFFFFFF


def records(keys: list[RowKey], arrays: list[np.ndarray]) -> np.ndarray:
    """Return each row's checksums and seal for one part's arrays, as uint32 [rows, 4]."""
    table = np.zeros((len(keys), 4), "<u4")
    for column, rows in enumerate(arrays):
        table[:, column] = [checksum(key, row) for key, row in zip(keys, rows, strict=True)]
    table[:, 3] = _seals(table)
    return table


def sealed(table: np.ndarray) -> np.ndarray:
    return table[..., 3] == _seals(table)


def _seals(table: np.ndarray) -> np.ndarray:
    return np.bitwise_xor.reduce(table[..., :3], axis=-1) ^ np.uint32(SEAL)
