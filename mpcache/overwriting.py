"""What --force may replace: an output that mpcache wrote, with nothing of the user's inside it."""

import json
import os
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

from mpcache.errors import MpcacheError, some_of
from mpcache.files import is_vacant
from mpcache.specs import Json

FILE_BROWSER_NOTES = (".DS_Store", "Thumbs.db", "desktop.ini")
MAX_RECORD_BYTES = 1_000_000_000


def require_force(path: Path, force: bool, option: str = "-o") -> None:
    if not (force or is_vacant(path)):
        raise MpcacheError(f"{path} exists. Choose another output with {option}, or replace it with --force.")


def require_replaceable(
    path: Path, force: bool, kind: str, is_ours: Callable[[Path], bool], option: str = "-o"
) -> None:
    """Refuse an existing output, unless --force is given and `is_ours` recognises it as that `kind`."""
    if is_vacant(path):
        return
    is_empty_file = path.is_file() and path.stat().st_size == 0
    if not (is_empty_file or is_ours(path)):
        inside = f" It holds {some_of(sorted(os.listdir(path)))}." if path.is_dir() else ""
        raise MpcacheError(
            f"{path} is not {kind} that mpcache wrote, or is too damaged to tell, so --force does not "
            f"replace it.{inside} Choose another output with {option}, or remove it yourself."
        )
    require_force(path, force, option)


def require_room_for_files(
    folder: Path, force: bool, kind: str, names: Collection[str], is_ours: bool, option: str = "-o"
) -> None:
    """Refuse an existing folder, unless --force is given and it is of that `kind`, with only these files."""
    require_replaceable(folder, force, kind, lambda _: is_ours, option)
    refuse_to_delete(folder, foreign_files(folder, names.__contains__))


def refuse_to_delete(path: Path, foreign: Collection[str], action: str = "--force") -> None:
    """Raise an error if `path` holds `foreign` entries, which mpcache did not write."""
    if foreign:
        raise MpcacheError(
            f"{path} also holds {some_of(foreign)}, which mpcache did not write and {action} would delete. "
            "Move that away first."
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


def _is_disposable(path: PurePosixPath) -> bool:
    """Whether this is a file browser's metadata or a killed writer's temporary file."""
    is_scratch = any(part.startswith(".") and part.endswith((".partial", ".lock")) for part in path.parts)
    return is_scratch or path.name in FILE_BROWSER_NOTES or path.name.startswith("._")
