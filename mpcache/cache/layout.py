"""The settings that determine a cache's features, and the arrays that store them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from mpcache.specs import BackboneSpec, BlockShape, FeatureShape, Json, to_json

MAX_CHUNK_ROWS = 256  # the checksums of one chunk then fill exactly one 4 KiB page
MAX_CHUNK_BYTES = 128 * 2**20
CHECKSUMS = "checksums"
FEATURE_ARRAYS = ("summary", "tokens", "scales")  # also the order of a row's checksums
BLOCK_GROUPS = ("blocks", "block_checksums")  # each has one array for each cached block


class RowArray(NamedTuple):
    shape: tuple[int, ...]  # of one row
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Part(NamedTuple):
    """Arrays that are written together: the last block's features, or one middle block's output.

    Each part has its own checksums, so that a block can be added without touching the others.
    """

    checksums: str
    features: tuple[str, ...]  # in the order of their checksums


def block_array(block: int) -> str:
    return f"blocks/{block}"


def block_part(block: int) -> Part:
    return Part(f"block_checksums/{block}", (block_array(block),))


@dataclass(frozen=True, kw_only=True)
class Layout:
    backbone: BackboneSpec
    shape: FeatureShape
    precision: str
    dtype: str
    summary_only: bool
    blocks: tuple[BlockShape, ...] = ()  # the middle blocks whose outputs are kept, in ascending order
    depth: int | None = None  # the number of the backbone's last block; known only if `blocks` are kept

    @property
    def block_numbers(self) -> list[int]:
        return [block.number for block in self.blocks]

    @property
    def block_dtype(self) -> str:
        """Blocks are never stored as int8: in tokens with a huge channel, the others would round to zero."""
        return "float16" if self.dtype == "int8" else self.dtype

    @property
    def features(self) -> dict[str, RowArray]:
        stored = np.dtype(self.block_dtype).newbyteorder("<")
        return self._last_features | {
            block_array(block.number): RowArray((block.prefix + block.tokens, block.width), stored)
            for block in self.blocks
        }

    @property
    def parts(self) -> list[Part]:
        last = Part(CHECKSUMS, tuple(name for name in FEATURE_ARRAYS if name in self._last_features))
        return [last, *map(block_part, self.block_numbers)]

    @property
    def arrays(self) -> dict[str, RowArray]:
        """All row arrays, checksums first, because the start of an HDF5 file survives truncation."""
        return {part.checksums: RowArray((4,), np.dtype("<u4")) for part in self.parts} | self.features

    @property
    def row_bytes(self) -> int:
        return sum(array.row_bytes for array in self.arrays.values())

    def bytes_with(self, names: Iterable[str]) -> int:
        """The size of a row that has these arrays, beside the small ones that every row has."""
        return sum(self.arrays[name].row_bytes for name in (CHECKSUMS, "summary", *names))

    @property
    def chunk_rows(self) -> int:
        """The rows in a chunk of any array. Blocks have no say in this, since they can be added later."""
        fitting = max(1, MAX_CHUNK_BYTES // max(array.row_bytes for array in self._last_features.values()))
        return min(MAX_CHUNK_ROWS, 2 ** (fitting.bit_length() - 1))

    def fingerprint(self) -> Json:
        """The settings that affect the stored features, except the blocks."""
        storage = {"precision": self.precision, "dtype": self.dtype, "summary_only": self.summary_only}
        return self.backbone.fingerprint() | storage

    def as_json(self) -> Json:
        """Without blocks, this is as format version 1 has it."""
        fields = to_json(self)
        if not self.blocks:
            del fields["blocks"], fields["depth"]
        return fields

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        nested: Json = {
            "backbone": BackboneSpec.from_json(fields["backbone"]),
            "shape": FeatureShape(**fields["shape"]),
            "blocks": tuple(BlockShape(**block) for block in fields.get("blocks", ())),
        }
        return cls(**fields | nested)

    @property
    def _last_features(self) -> dict[str, RowArray]:
        arrays = {"summary": RowArray((self.shape.summary_width,), np.dtype("<f4"))}
        if not self.summary_only:
            if self.dtype == "int8":
                arrays["scales"] = RowArray((self.shape.tokens,), np.dtype("<f4"))
            stored = np.dtype(self.dtype).newbyteorder("<")
            arrays["tokens"] = RowArray((self.shape.tokens, self.shape.token_width), stored)
        return arrays
