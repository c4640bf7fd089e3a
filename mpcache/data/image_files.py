"""The bytes behind an image's path: a file of its own, or a record of CIFAR-100's binary files."""

import os
import stat
from pathlib import Path

import numpy as np

from mpcache.data.formats import UnreadableImageError

MAX_FILE_BYTES = 4_000_000_000

CIFAR_FILES = ("train.bin", "test.bin")
CIFAR_SIDE = 32
CIFAR_LABEL_BYTES = 2  # coarse and fine; the red, green and blue planes follow
CIFAR_RECORD_BYTES = CIFAR_LABEL_BYTES + 3 * CIFAR_SIDE**2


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
