"""Zip files, and tar files that are not compressed."""

import tarfile
import threading
import zipfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from mpcache.data.containers.container import member_name, require_size_within_limit

UTF8_NAME = 0x800  # a flag of a zip file's member


class Zip:
    def __init__(self, path: Path) -> None:
        self._archive, self._lock = zipfile.ZipFile(path), threading.Lock()
        self._members = {
            _zip_name(member): member for member in self._archive.infolist() if not member.is_dir()
        }

    def names(self) -> Collection[str]:
        return self._members.keys()

    def read(self, name: str) -> bytes:
        member = self._members[name]
        require_size_within_limit(member.file_size)
        if member.flag_bits & 1:
            raise ValueError("it is encrypted")
        with self._lock, self._archive.open(member) as file:
            return file.read(member.file_size + 1)  # reaching the end checks its CRC


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without saying so."""
    if not member.flag_bits & UTF8_NAME:
        with suppress(UnicodeError):
            return member_name(member.filename.encode("cp437").decode())
    return member_name(member.filename)


class Tar:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[str, tuple[int, int]] = {}  # offset and size
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                name = member_name(member.name)
                if member.isfile() and not member.issparse():
                    self._places[name] = member.offset_data, member.size
                elif member.islnk() and (first := self._places.get(member_name(member.linkname))):
                    self._places[name] = first
                elif not member.isdir():  # it is listed, so that it is reported; links are not followed
                    self._places[name] = 0, 0
            # Python takes a file that ends between two members, or in a damaged header, for a whole one.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise ValueError("it is cut short")

    def names(self) -> Collection[str]:
        return self._places.keys()

    def read(self, name: str) -> bytes:
        offset, size = self._places[name]
        require_size_within_limit(size)
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
