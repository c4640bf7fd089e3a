"""What a storage format must provide. Its library writes the metadata; rows are plain byte ranges."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mpcache.cache.catalog import FORMAT_VERSION, Catalog, DamagedCatalogError
from mpcache.cache.layout import CHECKSUMS, LAST, Layout, RowArray, basis_columns, feature_arrays
from mpcache.errors import MpcacheError
from mpcache.runtime import files
from mpcache.runtime.outputs import InspectedKind, Output
from mpcache.specs import Json, require_readable_version

HEADER = "mpcache"
WEIGHTS = "backbone/weights"
SINCE_VERSION_3 = ("lookalike", "batch", "chosen")
TABLES = {
    "images": ("path", "label", "split", "group", "row", "carved", "stamp", "samples", *SINCE_VERSION_3),
    "rows": ("content", "view"),
    "skipped": ("path", "reason"),
}
COLUMNS = tuple(f"{table}/{name}" for table, names in TABLES.items() for name in names)
FIRST_VERSIONS = {f"images/{name}": 3 for name in SINCE_VERSION_3}  # of the format that has this column
GROUPS = (*TABLES, "backbone")
ARRAYS = (CHECKSUMS, *feature_arrays(LAST), WEIGHTS, *COLUMNS)


Each = Callable[[Callable[[], Any]], list[Any]]  # runs work on every rank, and gathers the results


class Chunk(NamedTuple):
    file: Path
    offset: int


class Store(ABC):
    safe_across_machines: bool
    header_name: str  # of the file inside the cache that has the header, or empty if the cache is that file

    chunks_in_a_round = sys.maxsize  # that each rank computes between two calls of `share`

    def __init__(self, path: Path) -> None:
        self.path = path  # as the user knows it
        self.local = path  # where its files are

    @property
    def header_file(self) -> Path:
        return self.local / self.header_name

    def writing(self, force: bool = False) -> AbstractContextManager[None]:
        """Refuse a second writer. `force` says that this one may be replacing the cache."""
        return files.sole_writer(self.path)

    def require_existing(self) -> None:
        if not (self.local.exists() or self.is_mid_update()):
            raise MpcacheError(f"{self.path} does not exist. Make it with `mpcache extract`.")

    def size(self) -> int:
        return files.size_on_disk(self.local)

    def file_size(self, path: Path) -> int:
        return path.stat().st_size if path.exists() else 0

    # Only an object store has work to do in the next four.

    def fetch(self, paths: Iterable[Path]) -> None:  # noqa: B027
        """Make these chunks readable."""

    def fetch_to_change(self, path: Path) -> None:  # noqa: B027
        """Make this chunk writable."""

    def share(self, each: Each) -> None:  # noqa: B027
        """Let all ranks, and any later writer, see what each has written. Every rank calls this."""

    def reread(self) -> list[str]:
        """Trust no local copy from now on, and describe the objects that are not as they were written."""
        return []

    def read_catalog(self) -> Catalog:
        self.require_existing()
        if self.is_mid_update():
            raise MpcacheError(
                f"{self.path} is incomplete: an update is running or was cut short. "
                "Run the same mpcache command again to finish it."
            )
        with self.reading(self.revision()):
            return self._decode_catalog()

    def _decode_catalog(self) -> Catalog:
        try:
            header = self.read_header()
            if header is None:
                raise MpcacheError(f"{self.path} exists, but is not an mpcache cache. Give another name.")
            require_readable_version(self.path, header["format_version"], FORMAT_VERSION)
            names = [name for name in COLUMNS if FIRST_VERSIONS.get(name, 1) <= header["format_version"]]
            names += _basis_names(Layout.from_json(header["layout"]))
            return Catalog.decode(self.path, header, {name: self._read_column(name) for name in names})
        except (MpcacheError, PermissionError, MemoryError):
            raise
        except Exception as error:  # the libraries raise all kinds on damaged files
            raise DamagedCatalogError(self.path, error) from None

    def _read_column(self, name: str) -> np.ndarray | list[str]:
        values = self.read_array(name, slice(None))
        return values.tolist() if values.dtype.kind in "OT" else values

    def intact_weights(self, catalog: Catalog) -> bytes | None:
        """The embedded backbone, or None if there is none or it is damaged."""
        if catalog.weights_checksum is None:
            return None
        try:
            weights = self.read_array(WEIGHTS, slice(None)).tobytes()
        except (KeyError, OSError, RuntimeError, ValueError):
            return None
        return weights if weights_checksum(weights) == catalog.weights_checksum else None

    def embedded_weights(self, catalog: Catalog) -> bytes | None:
        weights = self.intact_weights(catalog)
        if weights is None and catalog.weights_checksum is not None:
            raise MpcacheError(
                f"The backbone's weights inside {self.path} are damaged. "
                "Run its `mpcache extract` command again, which stores them anew and keeps the features."
            )
        return weights

    def require_replaceable(self) -> None:
        """Refuse unless this is a cache, with nothing of the user's inside it."""
        kind = InspectedKind("a cache", lambda _: self.foreign_entries() if self._is_cache() else None)
        Output(self.local, kind, force=True).check()

    def revision(self) -> tuple[int, int] | None:
        """A value that changes whenever a writer replaces the tables."""
        try:
            status = self.header_file.stat()
        except OSError:
            return None
        return None if self.is_mid_update() else (status.st_ino, status.st_mtime_ns)

    def require_revision(self, revision: tuple[int, int] | None) -> None:
        """Fail if the cache was rewritten. Readers take no lock, so a writer's work can look like damage."""
        if self.revision() != revision:
            raise MpcacheError(
                f"{self.path} was rewritten by another command, such as `mpcache compact`, while it was "
                "being read. Run this command again when that one has finished."
            ) from None

    @contextmanager
    def reading(self, revision: tuple[int, int] | None) -> Iterator[None]:
        """If the block fails because the cache is no longer at this revision, say so instead."""
        try:
            yield
        except (MpcacheError, OSError, ValueError):
            self.require_revision(revision)
            raise

    def _is_cache(self) -> bool:
        try:
            return self.read_header() is not None
        except PermissionError:
            raise
        except Exception:  # the libraries raise all kinds on other files
            return False

    @abstractmethod
    def foreign_entries(self) -> list[str]:
        """The files, arrays and attributes that someone else has put into this cache."""

    def own_nodes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the groups and of the arrays that mpcache writes in this cache."""
        try:
            layout = Layout.from_json((self.read_header() or {})["layout"])
        except (KeyError, TypeError, ValueError):  # a damaged header must not stop --force
            return GROUPS, ARRAYS
        return _group_names(layout), tuple(dict.fromkeys([*ARRAYS, *layout.arrays, *_basis_names(layout)]))

    def lost_in_update(self, layout: Layout) -> list[str]:
        """List the foreign entries that `write_catalog` would destroy: those in our groups and arrays."""
        ours = (*_group_names(layout), *ARRAYS)
        return [name for name in self.foreign_entries() if re.split("[/ ]", name)[0] in ours]

    def lost_in_rewrite(self, layout: Layout) -> list[str]:
        """The foreign entries that `replace_with` would not keep."""
        return self.foreign_entries()

    @abstractmethod
    def read_header(self) -> Json | None: ...

    @abstractmethod
    def read_array(self, name: str, rows: slice) -> np.ndarray:
        """Read rows through the format's library, which handles any compression. Text is decoded."""

    @abstractmethod
    def locate(self, name: str, array: RowArray, rows: int, chunk_rows: int) -> list[Chunk] | None:
        """Return each chunk's file and offset, or None if another tool compressed or rechunked the array."""

    @abstractmethod
    def write_catalog(self, catalog: Catalog, weights: bytes | None) -> None:
        """Create or update the store atomically, with room for all rows. None keeps the stored weights."""

    @abstractmethod
    def full_sizes(self, catalog: Catalog) -> dict[Path, int]:
        """The size that each file of rows must have, if it exists."""

    @abstractmethod
    def replace_with(self, other: Path) -> None:
        """Atomically replace this store with the finished one at `other`."""

    def rewrite_with(self, other: Path) -> None:
        """As `replace_with`, for a store that has all its rows anew."""
        self.replace_with(other)

    @abstractmethod
    def is_mid_update(self) -> bool: ...

    @abstractmethod
    def recover(self) -> None:
        """Finish or undo an update that was cut short. Only the holder of the lock may call this."""

    @abstractmethod
    def delete(self) -> None:
        """Delete the cache. Call `require_replaceable` first."""


def _group_names(layout: Layout) -> tuple[str, ...]:
    nested = (name.split("/")[0] for name in (*layout.arrays, *_basis_names(layout)) if "/" in name)
    return (*GROUPS, *dict.fromkeys(nested))


def _basis_names(layout: Layout) -> list[str]:
    return [name for block in layout.projected_blocks for name in basis_columns(block)]


def foreign_attributes(node: str, names: Iterable[str]) -> list[str]:
    """Describe the attributes of a group or array that mpcache did not write. The root's name is empty."""
    foreign = [f"the attribute {name}" for name in names if name != HEADER]
    return [f"{node} ({attribute})" for attribute in foreign] if node else foreign


def weights_checksum(weights: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(weights)
