"""The bytes behind an image's path: a file of its own, or a record of CIFAR-100's binary files."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

from mpcache.data.formats import RAW_SUFFIXES, UnreadableImageError
from mpcache.errors import MpcacheError

MAX_FILE_BYTES = 4_000_000_000

CIFAR_FILES = ("train.bin", "test.bin")
CIFAR_SIDE = 32
CIFAR_LABEL_BYTES = 2  # coarse and fine; the red, green and blue planes follow
CIFAR_RECORD_BYTES = CIFAR_LABEL_BYTES + 3 * CIFAR_SIDE**2


class MisfitImageError(MpcacheError):
    """A sound image that needs other settings."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def content_hash(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A file that cannot be opened is unreadable; a fault of the settings gets the file's name."""
    try:
        yield
    except OSError as error:
        raise UnreadableImageError(error.strerror or str(error)) from None
    except UnreadableImageError:
        raise
    except MpcacheError as error:
        raise MisfitImageError(path, str(error)) from None


def checked_status(path: Path) -> os.stat_result:
    status = (path.parent if _is_record(path) else path).stat()
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableImageError("not a file")
    if status.st_size > MAX_FILE_BYTES:
        raise UnreadableImageError("too large: the limit is 4 GB")
    return status


def read_image(path: Path) -> bytes:
    """A record comes as a PPM file, so that it is hashed and decoded like any other."""
    checked_status(path)
    if path.suffix.lower() in RAW_SUFFIXES:
        raise UnreadableImageError("a camera's raw file; develop it to JPEG or TIFF first")
    if not _is_record(path):
        return path.read_bytes()
    record = np.fromfile(
        path.parent, np.uint8, CIFAR_RECORD_BYTES, offset=int(path.name) * CIFAR_RECORD_BYTES
    )
    if len(record) < CIFAR_RECORD_BYTES:
        raise UnreadableImageError("past the end of its file")
    return (
        f"P6 {CIFAR_SIDE} {CIFAR_SIDE} 255\n".encode() + record[CIFAR_LABEL_BYTES:].reshape(3, -1).T.tobytes()
    )


def _is_record(path: Path) -> bool:
    return path.name.isdecimal() and path.parent.name in CIFAR_FILES and path.parent.is_file()
