"""Reading one image by its key. Nothing else in mpcache opens an image's file."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from mpcache.data import containers
from mpcache.data.decoding import decode
from mpcache.data.formats import RAW_SUFFIXES, UnreadableImageError
from mpcache.data.rgb import Decoded
from mpcache.errors import MpcacheError
from mpcache.specs import PixelRule

CIFAR_FILES = ("train.bin", "test.bin")
CIFAR_SIDE = 32
CIFAR_LABEL_BYTES = 2  # coarse and fine; the red, green and blue planes follow
CIFAR_RECORD_BYTES = CIFAR_LABEL_BYTES + 3 * CIFAR_SIDE**2


class WrongSettingsError(MpcacheError):
    """The image is intact, but needs other settings, such as --bands."""

    def __init__(self, place: str, reason: str) -> None:
        super().__init__(place, reason)
        self.place, self.reason = place, reason

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


class SampleReader(ABC):
    """Turns a key, which is an Item's `path`, into pixels. It is pickled for the decoding processes."""

    @abstractmethod
    def read(self, key: str) -> bytes:
        """The encoded image."""

    @abstractmethod
    def stamp(self, key: str) -> int:
        """A number that changes whenever the image does, found without reading the image."""

    @abstractmethod
    def place(self, key: str) -> str:
        """Return the image's location, for messages."""

    def decode(self, key: str, rule: PixelRule, content: bytes = b"") -> Decoded:
        """Read and decode an image. If a `content` hash is given, the file must still match it."""
        with self.reading(key):
            data = self.read(key)
            if content and content_hash(data) != content:
                raise UnreadableImageError("changed since it was listed")
            return decode(data, rule)

    @contextmanager
    def reading(self, key: str) -> Iterator[None]:
        """Sorts the errors of a block into unreadable images, which can be skipped, and wrong settings."""
        try:
            yield
        except OSError as error:
            raise UnreadableImageError(error.strerror or str(error)) from None
        except UnreadableImageError:
            raise
        except MpcacheError as error:
            raise WrongSettingsError(self.place(key), str(error)) from None


@dataclass(frozen=True)
class FileReader(SampleReader):
    """Reads a path from `root`. It may lead into a container, or to a CIFAR-100 record: train.bin/00042."""

    root: Path

    def read(self, key: str) -> bytes:
        path = self.root / key
        if path.suffix.lower() in RAW_SUFFIXES:
            raise UnreadableImageError("a camera's raw file; develop it to JPEG or TIFF first")
        return _record_as_ppm(path) if _is_record(path) else containers.read_bytes(path)

    def stamp(self, key: str) -> int:
        status = checked_status(self.root / key)
        # Tools restore the modification time, but none can restore the change time.
        facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        return xxhash.xxh3_64_intdigest(repr(facts).encode())

    def place(self, key: str) -> str:
        return str(self.root / key)


def content_hash(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


def checked_status(path: Path) -> os.stat_result:
    return containers.status_of(path.parent if _is_record(path) else path)


def _is_record(path: Path) -> bool:
    return path.name.isdecimal() and path.parent.name in CIFAR_FILES and path.parent.is_file()


def _record_as_ppm(path: Path) -> bytes:
    """Return a CIFAR record as PPM bytes, so that it is hashed and decoded like any other image."""
    record = np.fromfile(
        path.parent, np.uint8, CIFAR_RECORD_BYTES, offset=int(path.name) * CIFAR_RECORD_BYTES
    )
    if len(record) < CIFAR_RECORD_BYTES:
        raise UnreadableImageError("past the end of its file")
    return (
        f"P6 {CIFAR_SIDE} {CIFAR_SIDE} 255\n".encode() + record[CIFAR_LABEL_BYTES:].reshape(3, -1).T.tobytes()
    )
