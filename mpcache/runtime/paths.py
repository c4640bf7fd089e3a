"""The user's paths: telling addresses from them, and keeping absolute paths out of what people pass on."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpcache.errors import MpcacheError

ADDRESS = re.compile(r"[a-zA-Z][a-zA-Z\d+.-]+::?/|[\w.-]+@[\w.-]+:")  # a Path has turned s3:// into s3:/
CACHE_ADDRESS = re.compile(r"s3:[/\\]+[\w.-]+[/\\].+\.zarr/?")
AT_A_START = r"(?<![\w.:/\\+~-])"  # and not inside a word, a relative path or an address
PATH_START = re.compile(AT_A_START + r"(?:[A-Za-z]:)?" + re.escape(os.sep))
LONGEST_NAME = 255
# The folders of a file on any system, such as one that a table lists and this machine lacks.
FOLDERS_OF_A_FILE = re.compile(
    AT_A_START
    + r"(?:[A-Za-z]:[/\\]|[/\\]{1,2})"
    + r"(?:[^/\\,:;\n]{1,255}(?<! )[/\\])+"
    + r"(?=[^/\\,:;\n]{1,255}\.\w)"
)


class Address(type(Path())):  # type: ignore[misc]
    """The place of a cache in an object store. It is shown as it was typed, which a Path would not be."""

    def __str__(self) -> str:
        return re.sub("^s3:/+", "s3://", self.as_posix())

    def as_posix(self) -> str:
        return Path(*self.parts).as_posix()

    def exists(self) -> bool:
        """Only opening it can tell."""
        return True


def is_cache_address(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(CACHE_ADDRESS.fullmatch(os.fspath(value)))


def as_path(value: str | os.PathLike[str]) -> Path:
    return Address(value) if is_cache_address(value) else Path(value)


def refuse_address(value: object) -> None:
    if isinstance(value, str | os.PathLike) and ADDRESS.match(os.fspath(value)):
        shown = re.sub("(?<=:/).*@", "/", os.fspath(value))  # without any password
        raise MpcacheError(
            f"{shown} is an address, and only a cache can have one, such as s3://bucket/photos.zarr. Copy "
            "other files to or from this machine, or mount their storage."
        )


def without_absolute_paths(value: Any) -> Any:
    """Shorten each absolute path in a text, or in the texts of a JSON value.

    A path leads to a file's name or through a folder that exists, unlike labels such as /m/01g317.
    """
    if isinstance(value, dict):
        return {name: without_absolute_paths(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(without_absolute_paths, value))
    if not isinstance(value, str):
        return value
    value = FOLDERS_OF_A_FILE.sub(lambda match: match[0] if os.path.isdir(match[0]) else "", value)
    position = 0
    while match := PATH_START.search(value, position):
        start = match.start()
        end = position = match.end()
        stop = value.find(os.sep, end, end + LONGEST_NAME)
        while stop > end and os.path.isdir(value[start:stop]):
            end = stop + 1
            stop = value.find(os.sep, end, end + LONGEST_NAME)
        if end > match.end():
            shown = _shown_folder(Path(value[start:end]))
            value = value[:start] + shown + value[end:]
            position = start + len(shown)
    return value


def _shown_folder(folder: Path) -> str:
    """The way from the current folder, or else the folder's last name unless that is the user's."""
    if _is_private(Path.cwd()) and folder.is_relative_to(Path.cwd()):
        return "".join(part + os.sep for part in folder.relative_to(Path.cwd()).parts)
    return folder.name + os.sep if _is_private(folder.parent) else ""


def _is_private(folder: Path) -> bool:
    """Whether a path that starts in this folder says nothing of the machine's layout or its user's name."""
    return folder != folder.parent and folder not in Path(os.path.expanduser("~")).parents


def hide(path: Path, run: Path) -> tuple[str, str]:
    """Return a relative path for a run to record, and a key by which this machine can find the real one."""
    note = notes_on(path, "paths")
    with suppress(OSError):  # the relative path may still serve
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(os.fsencode(path))
    private_folders = filter(_is_private, run.resolve().parents)
    shared = filter(path.is_relative_to, private_folders)
    return path.relative_to(next(shared, path.parent)).as_posix(), note.name


def find(recorded: str, key: str | None, run: Path) -> Path | None:
    """Find a path that a run has recorded: by its key, from the current folder, or from one above the run."""
    if is_cache_address(recorded):
        return as_path(recorded)
    places = [start / recorded for start in (Path(), *run.resolve().parents)]
    if key and key.isalnum():
        with suppress(OSError):
            places.insert(0, Path(os.fsdecode((user_cache("paths") / key).read_bytes())))
    return next(filter(os.path.exists, places), None)


def notes_on(path: Path, topic: str) -> Path:
    """The file in which this user's machine may note something about an absolute path."""
    return user_cache(topic) / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def user_cache(topic: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mpcache", topic)
