"""Zip files, and tar files that are not compressed."""

import posixpath
import tarfile
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mpcache.data.formats import UnreadableImageError
from mpcache.errors import MpcacheError

MAX_FILE_BYTES = 4_000_000_000
UTF8_NAME = 0x800  # a flag of a zip file's member
ZIP_SIGNATURE = b"PK\x03\x04"
PADDING_BYTES = 2**16  # read at a time, between tar files that were joined
Extent = tuple[int, int]  # offset and size


def member_name(stored: str) -> str:
    return "/".join(part for part in stored.replace("\\", "/").split("/") if part not in ("", "."))


def require_size_within_limit(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableImageError("too large: the limit is 4 GB")


class Zip:
    def __init__(self, path: Path) -> None:
        self._archive = zipfile.ZipFile(path)
        self._lock = threading.Lock()
        self.members: dict[str, zipfile.ZipInfo] = {}
        # Only the last directory of a file is read, so an archive in front of it would be overlooked.
        with path.open("rb") as file:
            starts_with_member = file.read(len(ZIP_SIGNATURE)) == ZIP_SIGNATURE
        if starts_with_member and all(member.header_offset for member in self._archive.infolist()):
            raise MpcacheError(f"{path} is several zip files joined together. Give a folder that holds each.")
        for member in self._archive.infolist():
            if member.is_dir():
                continue
            name = _zip_name(path, member)
            first = self.members.setdefault(name, member)
            if (first.CRC, first.file_size) != (member.CRC, member.file_size):
                _refuse_repeated_name(path, name)

    def read(self, name: str) -> bytes:
        member = self.members[name]
        require_size_within_limit(member.file_size)
        if member.flag_bits & 1:
            raise ValueError("it is encrypted")
        with self._lock, self._archive.open(member) as file:
            return file.read(member.file_size + 1)  # reaching the end checks its CRC


def _zip_name(path: Path, member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without saying so. Windows does not name its code page."""
    if member.flag_bits & UTF8_NAME or member.filename.isascii():
        return member_name(member.filename)
    try:
        return member_name(member.filename.encode("cp437").decode())
    except UnicodeError:
        raise MpcacheError(
            f"The names in {path}, such as {member.filename}, are not UTF-8, and it does not say which "
            "encoding they have. Unpack it on the machine that made it, or zip it again with UTF-8 names."
        ) from None


class Tar:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.members: dict[str, Extent] = {}
        with path.open("rb") as file:
            for member in _tar_members(file):
                if not member.isdir():
                    self._add(member)

    def read(self, name: str) -> bytes:
        return self._read(self.members[name])

    def _add(self, member: tarfile.TarInfo) -> None:
        extent = (0, 0)  # other links are not followed, but they are listed so that they are reported
        if member.isfile() and not member.issparse():
            extent = (member.offset_data, member.size)
        elif member.islnk():
            extent = self.members.get(member_name(member.linkname), extent)
        name = member_name(member.name)
        first = self.members.setdefault(name, extent)
        if first != extent and self._read(first) != self._read(extent):
            _refuse_repeated_name(self._path, name)

    def _read(self, extent: Extent) -> bytes:
        offset, size = extent
        require_size_within_limit(size)
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(size)


def _tar_members(file: BinaryIO) -> Iterator[tarfile.TarInfo]:
    """Read on past each end of an archive, since `cat` joins them. tarfile's `ignore_zeros` hides damage."""
    while True:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            yield from archive
            file.seek(archive.offset)
        # Python takes a file that ends between two members, or in a damaged header, for a whole one.
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is cut short")
        rest = b""
        while not rest:
            padding = file.read(PADDING_BYTES)
            if not padding:
                return
            rest = padding.lstrip(b"\0")
        file.seek(file.tell() - len(rest))


def _refuse_repeated_name(path: Path, name: str) -> None:
    if not posixpath.basename(name).startswith("."):  # hidden files are never read
        raise MpcacheError(
            f"{path} holds different files that are all named {name}. The later may correct the earlier, or "
            "be another image. Pack it again with one file for each name, or keep joined archives apart."
        )
