"""What a storage format must provide. Its library writes the metadata; rows are plain byte ranges."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from mpcache.cache.catalog import Catalog, DamagedCatalogError, Tables, require_known_format
from mpcache.cache.layout import RowArray
from mpcache.errors import MpcacheError
from mpcache.specs import Json

HEADER = "mpcache"
WEIGHTS = "backbone/weights"
TABLES = ("images", "rows", "skipped")


class Chunk(NamedTuple):
    file: Path
    offset: int


class Store(ABC):
    safe_across_machines: bool

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_catalog(self) -> Catalog:
        if not self.path.exists():
            raise MpcacheError(f"{self.path} does not exist. Make it with `mpcache extract`.")
        if self.is_mid_update():
            raise MpcacheError(
                f"{self.path} is incomplete: an update is running or was cut short. "
                "Run the same mpcache command again to finish it."
            )
        try:
            header = self.read_header()
            if header is None:
                raise MpcacheError(f"{self.path} exists, but is not an mpcache cache. Give another name.")
            require_known_format(self.path, header)
            return Catalog.decode(self.path, header, self.read_columns())
        except (MpcacheError, PermissionError, MemoryError):
            raise
        except Exception as error:  # the libraries raise all kinds on damaged files
            raise DamagedCatalogError(self.path, error) from None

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

    @abstractmethod
    def read_header(self) -> Json | None: ...

    @abstractmethod
    def read_columns(self) -> Tables: ...

    @abstractmethod
    def read_array(self, name: str, rows: slice) -> np.ndarray:
        """Through the format's library, whatever the compression."""

    @abstractmethod
    def locate(self, name: str, array: RowArray, rows: int, chunk_rows: int) -> list[Chunk] | None:
        """Where each chunk's bytes lie; None if another tool has compressed or rechunked the array."""

    @abstractmethod
    def write_catalog(self, catalog: Catalog, weights: bytes | None) -> None:
        """Create or update the store atomically, with room for every row. None keeps the stored weights."""

    @abstractmethod
    def full_sizes(self, catalog: Catalog) -> dict[Path, int]:
        """The size that each file of rows must have, if it exists."""

    @abstractmethod
    def replace_with(self, other: Path) -> None:
        """Become the finished store at `other`, atomically."""

    @abstractmethod
    def is_mid_update(self) -> bool: ...

    @abstractmethod
    def recover(self) -> None:
        """Finish or undo an update that was cut short. Only the holder of the lock may call this."""

    @abstractmethod
    def delete(self) -> None: ...


def weights_checksum(weights: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(weights)
