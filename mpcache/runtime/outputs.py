"""Claiming an output: locking it, telling whether it is ours and unedited, and replacing it atomically.

A folder gets a receipt with the digest of each file, and a single file ends with its own digest.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Self

from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime import files
from mpcache.specs import Json

RECEIPT = ".mpcache.json"
DIGEST_NAME = "mpcache_sha256"
TENSOR_SUFFIXES = (".safetensors", ".npz")  # a difference in one of these is damage, and nobody's work
FILE_BROWSER_NOTES = (".DS_Store", "Thumbs.db", "desktop.ini")
MAX_RECORD_BYTES = 1_000_000_000


@dataclass
class Receipt:
    """What mpcache wrote into a folder. While a file is being replaced, it has two digests."""

    kind: str
    digests: dict[str, list[str]] = field(default_factory=dict)
    unfinished: str | None = None  # identifies a command with --force that has begun, and may be resumed

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        record = json_record(folder / RECEIPT, ("kind", "digests", "unfinished"))
        return cls(record["kind"], record["digests"], record["unfinished"]) if record else None

    def write(self, folder: Path) -> None:
        files.write_whole(folder / RECEIPT, json.dumps(asdict(self), indent=2).encode())

    def edited(self, folder: Path) -> list[str]:
        checked = (name for name in self.digests if not name.endswith(TENSOR_SUFFIXES))
        names = [name for name in checked if (folder / name).is_file()]
        return [name for name in names if file_digest(folder / name) not in self.digests[name]]


@dataclass(frozen=True)
class Kind:
    noun: str
    option: str = field(default="-o", kw_only=True)  # the flag that names it

    def users_work(self, path: Path) -> list[str] | None:
        """List what someone has added or edited. Return None if mpcache did not write this at all."""
        raise NotImplementedError

    def seal(self, path: Path) -> None:
        """Mark a finished output, so that a later edit shows."""


@dataclass(frozen=True)
class FolderKind(Kind):
    """A folder older than receipts is known by the `keys` of its `record`, and by its files' `names`."""

    record: str = ""
    keys: tuple[str, ...] = ()
    names: tuple[str, ...] = ()

    def receipt(self, path: Path) -> Receipt | None:
        if receipt := Receipt.read(path):
            return receipt if receipt.kind == self.noun else None
        if not self.record or json_record(path / self.record, self.keys) is None:
            return None
        digests = {name: [file_digest(path / name)] for name in self.names if (path / name).is_file()}
        return Receipt(self.noun, digests)

    def users_work(self, path: Path) -> list[str] | None:
        receipt = self.receipt(path)
        if receipt is None:
            return None
        added = foreign_files(path, lambda name: name == RECEIPT or name in receipt.digests)
        return added + [f"changes to {name}" for name in receipt.edited(path)]

    def seal(self, path: Path) -> None:
        names = foreign_files(path, lambda name: False)
        Receipt(self.noun, {name: [file_digest(path / name)] for name in names}).write(path)


@dataclass(frozen=True)
class FileKind(Kind):
    signature: bytes  # occurs in every such file, of any release
    trailer: Callable[[str], bytes]  # writes DIGEST_NAME and a digest in a form that the file's readers allow

    was_always_sealed: bool = False  # if not, one without a digest is from an earlier release

    def users_work(self, path: Path) -> list[str] | None:
        content = path.read_bytes() if path.is_file() else b""
        if self.signature not in content:
            return None
        if DIGEST_NAME.encode() not in content and not self.was_always_sealed:
            return []
        length = len(self.trailer(hashlib.sha256().hexdigest()))
        digest = hashlib.sha256(memoryview(content)[:-length]).hexdigest()
        return [] if content.endswith(self.trailer(digest)) else ["changes"]

    def seal(self, path: Path) -> None:
        trailer = self.trailer(file_digest(path))
        with path.open("ab") as file:
            file.write(trailer)


@dataclass(frozen=True)
class InspectedKind(Kind):
    """An output that grows in place, and so cannot be sealed. Its contents have to tell."""

    inspect: Callable[[Path], list[str] | None]

    def users_work(self, path: Path) -> list[str] | None:
        return self.inspect(path)


@dataclass(frozen=True)
class Output:
    """A place to write to. `claim` gives one that is locked and checked."""

    path: Path
    kind: Kind
    force: bool

    def check(self) -> None:
        """Refuse an existing output, unless --force is given and it is ours and unedited."""
        path = self.path
        if files.is_vacant(path):
            return
        is_empty_file = path.is_file() and path.stat().st_size == 0
        users_work = [] if is_empty_file else self.kind.users_work(path)
        if users_work is None:
            raise self.not_ours()
        if not self.force:
            raise MpcacheError(
                f"{path} exists. Choose another output with {self.kind.option}, or replace it with --force."
            )
        refuse_to_delete(path, users_work)

    def not_ours(self) -> MpcacheError:
        inside = f" It holds {shortlist(sorted(os.listdir(self.path)))}." if self.path.is_dir() else ""
        return MpcacheError(
            f"{self.path} is not {self.kind.noun} that mpcache wrote, or is too old or damaged to tell, so "
            f"--force does not replace it.{inside} Choose another output with {self.kind.option}, or remove "
            "it yourself."
        )

    @contextmanager
    def replacement(self) -> Iterator[Path]:
        """Yield a temporary path. If the block succeeds, what it wrote there becomes the output."""
        with files.scratch_beside(self.path) as scratch:
            yield scratch
            self.kind.seal(scratch)
            self.check()  # someone may have worked on the old output meanwhile
            files.publish(scratch, self.path)

    def write(self, contents: bytes | dict[str, bytes]) -> None:
        """Write a file, or a folder of these files."""
        with self.replacement() as scratch:
            if isinstance(contents, bytes):
                scratch.write_bytes(contents)
                return
            scratch.mkdir()
            for name, content in contents.items():
                (scratch / name).write_bytes(content)


@contextmanager
def claim(path: Path, kind: Kind, force: bool) -> Iterator[Output]:
    with files.sole_writer(path):
        output = Output(path, kind, force)
        output.check()
        yield output


def refuse_to_delete(path: Path, users_work: Collection[str], action: str = "--force") -> None:
    if users_work:
        raise MpcacheError(
            f"{path} holds {shortlist(users_work)}, which mpcache did not write and {action} would delete. "
            "Move what you have added or edited away first."
        )


def foreign_files(folder: Path, is_ours: Callable[[str], bool]) -> list[str]:
    """List the files below a folder that `is_ours` rejects. All paths are relative to the folder."""
    entries = (entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir())
    names = sorted(entry.relative_to(folder).as_posix() for entry in entries)
    return [name for name in names if not (is_ours(name) or _is_disposable(PurePosixPath(name)))]


def json_record(path: Path, keys: Collection[str]) -> Json | None:
    """The JSON object in a file, if it has all these keys. Other tools use the same file names."""
    if not path.is_file() or path.stat().st_size > MAX_RECORD_BYTES:
        return None
    try:
        record = json.loads(path.read_bytes())
    except (RecursionError, ValueError):
        return None
    return record if isinstance(record, dict) and all(key in record for key in keys) else None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_disposable(path: PurePosixPath) -> bool:
    """Whether this is a file browser's metadata or a killed writer's temporary file."""
    is_scratch = any(part.startswith(".") and part.endswith((".partial", ".lock")) for part in path.parts)
    return is_scratch or path.name in FILE_BROWSER_NOTES or path.name.startswith("._")
