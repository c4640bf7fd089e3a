"""Paths that may lead into a zip, tar or Parquet file, such as photos.zip/cat/1.jpg."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from mpcache.data.containers.archives import Tar, Zip, require_size_within_limit
from mpcache.data.containers.parquet import Parquet
from mpcache.data.formats import UnreadableImageError
from mpcache.errors import MpcacheError

# Each is thread-safe, has the names of its `members` in their stored order, and raises KeyError on reading
# any other. Those names are only ever looked up in it, and are never used as paths.
Container = Zip | Tar | Parquet
KINDS: dict[str, type[Container]] = {".zip": Zip, ".tar": Tar, ".parquet": Parquet}
ANY_SUFFIX = "|".join(map(re.escape, KINDS))
SUFFIX = re.compile(f"({ANY_SUFFIX})(?=/|$)", re.IGNORECASE)
OPEN_CONTAINERS = 200  # fewer than macOS lets a process have open


def is_container(path: Path) -> bool:
    return path.suffix.lower() in KINDS and path.is_file()


def is_folder(path: Path) -> bool:
    """Whether other paths can start from this one."""
    return path.is_dir() or is_container(path)


def resolved(path: Path) -> Path:
    """Resolve a path. A container keeps its name: the Hub's cache links to files that have no suffix."""
    return path.parent.resolve() / path.name if is_container(path) else path.resolve()


def open_container(path: Path) -> Container:
    status = path.stat()
    return _opened(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_status(path: Path) -> os.stat_result:
    """Return the status of the file, or of the container that holds it."""
    return _regular(_split(path)[0].stat())


def exists(path: Path) -> bool:
    file, member = _split(path)
    return member in open_container(file).members if member else os.path.exists(path)


def is_member(path: Path) -> bool:
    return bool(_split(path)[1])


def read_bytes(path: Path) -> bytes:
    file, member = _split(path)
    if not member:
        require_size_within_limit(_regular(path.stat()).st_size)
        with open(path, "rb", buffering=0) as plain:
            return plain.readall()
    try:
        with container_faults(file):
            return open_container(file).read(member)
    except KeyError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from None


def read_edges(path: Path, size: int) -> bytes:
    """Read the first and the last `size` bytes of a file, or all of a member."""
    if is_member(path):
        return read_bytes(path)
    with path.open("rb") as file:
        start = file.read(size)
        file.seek(max(size, path.stat().st_size - size))
        return start + file.read(size)


@contextmanager
def container_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, MemoryError, MpcacheError):
        raise
    except Exception as error:  # each library has errors of its own
        kind = path.suffix[1:].lower().replace("parquet", "Parquet")
        raise UnreadableImageError(f"{path} cannot be read as a {kind} file: {error}") from None


@lru_cache(OPEN_CONTAINERS)
def _opened(path: Path, *version: int) -> Container:
    with container_faults(path):
        return KINDS[path.suffix.lower()](path)


def _regular(status: os.stat_result) -> os.stat_result:
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableImageError("not a file")
    return status


def _split(path: Path) -> tuple[Path, str]:
    """Return a container and a member's name, or else the path itself and no name."""
    text = path.as_posix()
    for suffix in SUFFIX.finditer(text):
        if os.path.isfile(text[: suffix.end()]):
            return Path(text[: suffix.end()]), text[suffix.end() + 1 :]
    return path, ""
