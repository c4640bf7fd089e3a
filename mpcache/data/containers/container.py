"""A file that holds images, and is read without unpacking it."""

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from mpcache.data.formats import UnreadableImageError

MAX_FILE_BYTES = 4_000_000_000


class Container(Protocol):
    """Its members' names are only ever looked up in it, and are never used as paths. It is thread-safe."""

    def __init__(self, path: Path) -> None: ...

    def names(self) -> Collection[str]:
        """The members, in their stored order."""
        ...

    def read(self, name: str) -> bytes:
        """Raise KeyError if there is no such member."""
        ...


def member_name(stored: str) -> str:
    return "/".join(part for part in stored.replace("\\", "/").split("/") if part not in ("", "."))


def require_size_within_limit(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableImageError("too large: the limit is 4 GB")
