"""This machine's copies of stored objects, named by checksum. A cache's folder has hard links to them."""

import os
import shutil
import socket
import tempfile
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from mpcache.runtime import files
from mpcache.runtime.paths import user_cache

MOST_BYTES = 50 * 10**9


class Mirror:
    def __init__(self) -> None:
        self.root = user_cache("mirror")
        self._objects = self.root / "objects"
        self._objects.mkdir(parents=True, exist_ok=True, mode=0o700)
        processes = self.root / "open" / socket.gethostname()
        processes.mkdir(parents=True, exist_ok=True)
        for folder in processes.glob("[0-9]*-*"):
            if not psutil.pid_exists(int(folder.name.split("-")[0])):
                shutil.rmtree(folder, ignore_errors=True)
        self._private = tempfile.TemporaryDirectory(prefix=f"{os.getpid()}-", dir=processes)
        self.private = Path(self._private.name)  # it lasts as long as this object

    def has(self, digest: str) -> bool:
        return (self._objects / digest).exists()

    def is_link(self, digest: str, file: Path) -> bool:
        return self.has(digest) and file.samefile(self._objects / digest)

    def scratch(self) -> Path:
        return self.private / uuid.uuid4().hex

    def add(self, digest: str, file: Path) -> None:
        files.sync(file)
        self._link(file, self._objects / digest)

    def link(self, digest: str, file: Path) -> None:
        os.utime(self._objects / digest)
        self._link(self._objects / digest, file)

    def detach(self, file: Path) -> None:
        """Give the file bytes of its own, so that it can be changed."""
        if file.exists() and file.stat().st_nlink > 1:
            copy = shutil.copyfile(file, self.scratch())
            files.sync(copy)
            copy.replace(file)

    def make_room(self, needed: int, kept: Collection[str]) -> None:
        """Remove the objects that were used longest ago, but none that is `kept` or in a cache's folder."""
        found = {}
        for path in self._objects.iterdir():
            with suppress(FileNotFoundError):  # another process is making room too
                found[path] = path.stat()
        excess = needed + sum(status.st_size for status in found.values()) - MOST_BYTES
        excess = max(excess, needed - shutil.disk_usage(self.root).free)
        for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
            if excess > 0 and found[path].st_nlink == 1 and path.name not in kept:
                path.unlink(missing_ok=True)
                excess -= found[path].st_size
        files.require_free_space(self._objects, needed, "Set XDG_CACHE_HOME to a folder on a larger disk.")

    def _link(self, file: Path, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = self.scratch()
        os.link(file, scratch)
        scratch.replace(target)
        scratch.unlink(missing_ok=True)  # renaming does nothing if both are links to one file
