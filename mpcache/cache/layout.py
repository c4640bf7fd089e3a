"""The settings that determine a cache's features, and the arrays that store them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mpcache.specs import COMPACT, BackboneSpec, BlockShape, FeatureShape, Json, kept_axes, to_json

MAX_CHUNK_ROWS = 256  # the checksums of one chunk then fill exactly one 4 KiB page
MAX_CHUNK_BYTES = 128 * 2**20
CHECKSUMS = "checksums"
LAST = 0  # stands for the backbone's own output, where the middle blocks have their numbers
BLOCK_GROUPS = ("blocks", "block_checksums", "block_summaries", "block_scales")  # an array for each block
BASIS_GROUPS = ("means", "axes")
FLOAT = np.dtype("<f4")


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

    block: int
    checksums: str
    features: tuple[str, ...]  # in the order of their checksums


class FeatureArrays(NamedTuple):
    """The names of a block's arrays. A cache has those that its storage type needs."""

    summary: str
    tokens: str
    scales: str


def feature_arrays(block: int) -> FeatureArrays:
    if block == LAST:
        return FeatureArrays("summary", "tokens", "scales")
    return FeatureArrays(f"block_summaries/{block}", f"blocks/{block}", f"block_scales/{block}")


def basis_columns(block: int) -> list[str]:
    """The names of a compact block's mean and axes."""
    name = "last" if block == LAST else block
    return [f"{group}/{name}" for group in BASIS_GROUPS]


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
    def is_compact(self) -> bool:
        return self.dtype == COMPACT

    @property
    def block_dtype(self) -> str:
        """Plain int8 is not for blocks: in tokens with a huge channel, the others would round to zero."""
        return "float16" if self.dtype == "int8" else self.dtype

    @property
    def projected_blocks(self) -> list[int]:
        """Those whose tokens are kept on their principal axes."""
        if not self.is_compact:
            return []
        return self.block_numbers if self.summary_only else [*self.block_numbers, LAST]

    @cached_property
    def features(self) -> dict[str, RowArray]:
        arrays = self._last_features
        for block in self.blocks:
            if self.is_compact:  # the Features that heads read, and not the output as it was computed
                arrays |= self._arrays(block.number, block.feature_shape)
            else:
                stored = np.dtype(self.block_dtype).newbyteorder("<")
                name = feature_arrays(block.number).tokens
                arrays[name] = RowArray((block.prefix + block.tokens, block.width), stored)
        return arrays

    @property
    def parts(self) -> list[Part]:
        return [self.part(block) for block in (LAST, *self.block_numbers)]

    def part(self, block: int) -> Part:
        checksums = CHECKSUMS if block == LAST else f"block_checksums/{block}"
        return Part(block, checksums, tuple(name for name in feature_arrays(block) if name in self.features))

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
        arrays = self._arrays(LAST, self.shape)
        return {"summary": arrays["summary"]} if self.summary_only else arrays

    def _arrays(self, block: int, shape: FeatureShape) -> dict[str, RowArray]:
        names = feature_arrays(block)
        arrays = {names.summary: RowArray((shape.summary_width,), FLOAT)}
        stored = np.dtype("int8" if self.is_compact else self.dtype).newbyteorder("<")
        if stored == np.int8:
            arrays[names.scales] = RowArray((shape.tokens,), FLOAT)
        width = kept_axes(shape.token_width) if self.is_compact else shape.token_width
        return arrays | {names.tokens: RowArray((shape.tokens, width), stored)}
