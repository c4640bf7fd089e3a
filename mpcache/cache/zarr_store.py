"""A Zarr v3 group with one uncompressed file for each chunk.

An update touches many files. So it is written in full to a staging folder, which one rename turns into
the committed folder, and its entries are then moved into place; moving can be repeated after a crash.
"""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from mpcache.cache.catalog import Catalog
from mpcache.cache.layout import BLOCK_GROUPS, Layout, RowArray
from mpcache.cache.store import HEADER, WEIGHTS, Chunk, Store, foreign_attributes
from mpcache.runtime import files
from mpcache.runtime.host import ctrl_c_deferred
from mpcache.runtime.outputs import foreign_files, json_record
from mpcache.specs import Json

METADATA = "zarr.json"
MANIFEST = "mpcache.json"  # only in an object store, or in a copy from there
STAGED = ".staged"
COMMITTED = ".committed"


class ZarrStore(Store):
    safe_across_machines = True  # ranks share no file
    header_name = METADATA

    def read_header(self) -> Json | None:
        return self._attributes().get(HEADER)

    def foreign_entries(self) -> list[str]:
        groups, arrays = self.own_nodes()
        own_file = re.compile(
            rf"(({'|'.join((*groups, *arrays))})/)?zarr\.json"
            rf"|({'|'.join(arrays)})/c([./]\d+)*"  # a chunk
            rf"|({STAGED}|{COMMITTED})/.*|{re.escape(MANIFEST)}"
        )
        foreign = foreign_files(self.local, lambda name: bool(own_file.fullmatch(name)))
        for node in ("", *groups, *arrays):
            foreign += foreign_attributes(node, self._attributes(node))
        return foreign

    def lost_in_rewrite(self, layout: Layout) -> list[str]:
        return self.lost_in_update(layout)

    def read_array(self, name: str, rows: slice) -> np.ndarray:
        return np.asarray(zarr.open_array(self.local / name, mode="r")[rows])

    def locate(self, name: str, array: RowArray, rows: int, chunk_rows: int) -> list[Chunk] | None:
        stored: Any = zarr.open_array(self.local / name, mode="r").metadata
        codecs = [codec.to_dict() for codec in stored.codecs]
        is_plain = (
            [codec["name"] for codec in codecs] == ["bytes"]
            and codecs[0].get("configuration", {}).get("endian", "little") == "little"
            and stored.shape == (rows, *array.shape)
            and stored.chunks == (chunk_rows, *array.shape)
            and stored.data_type.to_native_dtype() == array.dtype
        )
        if not is_plain:
            return None
        indices = ((chunk, *[0] * len(array.shape)) for chunk in range(math.ceil(rows / chunk_rows)))
        return [Chunk(self.local / name / stored.encode_chunk_key(index), 0) for index in indices]

    def write_catalog(self, catalog: Catalog, weights: bytes | None) -> None:
        if self.read_header() is None:
            with files.scratch_beside(self.local) as scratch:
                _write_group(scratch, catalog, weights)
                files.publish(scratch, self.local)
            return
        try:
            _write_group(self.local / STAGED, catalog, weights)
            self.replace_with(self.local / STAGED)
        finally:
            files.remove(self.local / STAGED)

    def full_sizes(self, catalog: Catalog) -> dict[Path, int]:
        layout = catalog.layout
        return {
            chunk.file: layout.chunk_rows * array.row_bytes
            for name, array in layout.arrays.items()
            for chunk in self.locate(name, array, len(catalog.row_keys), layout.chunk_rows) or []
        }

    def replace_with(self, other: Path) -> None:
        if kept := {name: value for name, value in self._attributes().items() if name != HEADER}:
            zarr.open_group(other, mode="r+").update_attributes(kept)
        (self.local / MANIFEST).unlink(missing_ok=True)  # it would be untrue if this were uploaded again
        files.sync_tree(other)
        other.rename(self.local / COMMITTED)
        files.sync(self.local)
        self.recover()

    def is_mid_update(self) -> bool:
        return (self.local / COMMITTED).exists()

    def recover(self) -> None:
        if not self._is_cache():
            return
        files.remove(self.local / STAGED)
        if not self.is_mid_update():
            return
        _move_entries(self.local / COMMITTED, self.local)
        files.remove(self.local / COMMITTED)
        files.sync(self.local)

    def delete(self) -> None:
        files.discard(self.local)

    def _attributes(self, node: str = "") -> Json:
        if node:  # a damaged array must not stop --force from replacing the cache
            return (json_record(self.local / node / METADATA, ()) or {}).get("attributes", {})
        if not self.header_file.is_file():
            return {}
        return json.loads(self.header_file.read_bytes()).get("attributes", {})


def _move_entries(committed: Path, group: Path) -> None:
    """Move an update's entries into a group. Repeating this after a crash finishes the job."""
    for entry in sorted(committed.iterdir()):
        target = group / entry.name
        if entry.is_file():
            entry.replace(target)
        elif entry.name in BLOCK_GROUPS or os.listdir(entry) == [METADATA]:
            target.mkdir(exist_ok=True)  # arrays that only grow keep their chunks
            _move_entries(entry, target)
        elif os.listdir(entry):
            files.remove(target)
            entry.rename(target)
    files.sync(group)


@ctrl_c_deferred()  # Zarr's threads would go on writing into a folder that is being removed
def _write_group(path: Path, catalog: Catalog, weights: bytes | None) -> None:
    header, columns = catalog.encode()
    group = zarr.create_group(path, attributes={HEADER: header}, zarr_format=3)
    flat_keys: Any = {"name": "default", "configuration": {"separator": "."}}
    for name, values in columns.items():
        is_text = isinstance(values, list)
        data = np.asarray(values, np.dtypes.StringDType() if is_text else None)
        chunks = tuple(max(1, side) for side in data.shape)
        group.create_array(name, data=data, chunks=chunks, chunk_key_encoding=flat_keys)
    if weights is not None:
        data = np.frombuffer(weights, np.uint8)
        group.create_array(WEIGHTS, data=data, chunks=(min(len(data), 2**27),), compressors=None)
    for name, array in catalog.layout.arrays.items():
        group.create_array(
            name,
            shape=(len(catalog.row_keys), *array.shape),
            chunks=(catalog.layout.chunk_rows, *array.shape),
            dtype=array.dtype,
            compressors=None,
            fill_value=0,
            chunk_key_encoding=flat_keys,
        )
