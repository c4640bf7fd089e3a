"""The settings that determine a cache's features, and the arrays that store them."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mpcache.specs import BackboneSpec, FeatureShape, Json, differences, to_json

MAX_CHUNK_ROWS = 256  # the checksums of one chunk then fill exactly one 4 KiB page
MAX_CHUNK_BYTES = 128 * 2**20
CHECKSUMS = "checksums"
FEATURE_ARRAYS = ("summary", "tokens", "scales")  # also the order of a row's checksums


class RowArray(NamedTuple):
    shape: tuple[int, ...]  # of one row
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, kw_only=True)
class Layout:
    backbone: BackboneSpec
    shape: FeatureShape
    precision: str
    dtype: str
    summary_only: bool

    @property
    def features(self) -> dict[str, RowArray]:
        arrays = {"summary": RowArray((self.shape.summary_width,), np.dtype("<f4"))}
        if not self.summary_only:
            if self.dtype == "int8":
                arrays["scales"] = RowArray((self.shape.tokens,), np.dtype("<f4"))
            stored = np.dtype(self.dtype).newbyteorder("<")
            arrays["tokens"] = RowArray((self.shape.tokens, self.shape.token_width), stored)
        return arrays

    @property
    def arrays(self) -> dict[str, RowArray]:
        """All row arrays, smallest first, because the start of an HDF5 file survives truncation."""
        return {CHECKSUMS: RowArray((4,), np.dtype("<u4")), **self.features}

    @property
    def row_bytes(self) -> int:
        return sum(array.row_bytes for array in self.arrays.values())

    @property
    def chunk_rows(self) -> int:
        fitting = max(1, MAX_CHUNK_BYTES // max(array.row_bytes for array in self.arrays.values()))
        return min(MAX_CHUNK_ROWS, 2 ** (fitting.bit_length() - 1))

    def differences_from(self, wanted: "Layout") -> list[str]:
        return differences(self._fingerprint(), wanted._fingerprint())

    def _fingerprint(self) -> Json:
        own = {name: value for name, value in to_json(self).items() if name not in ("backbone", "shape")}
        return self.backbone.fingerprint() | own

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        nested: Json = {
            "backbone": BackboneSpec.from_json(fields["backbone"]),
            "shape": FeatureShape(**fields["shape"]),
        }
        return cls(**fields | nested)
