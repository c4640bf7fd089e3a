"""Writing files and folders so that a crash leaves the old state or the new one."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpcache.errors import MpcacheError
from mpcache.runtime.host import ctrl_c_deferred
from mpcache.runtime.paths import refuse_address
from mpcache.runtime.progress import log

StrPath = str | os.PathLike[str]
HDF5_SUFFIXES = (".h5", ".hdf5")
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


def is_cache_path(path: Path) -> bool:
    return path.suffix.lower() in (".zarr", *HDF5_SUFFIXES)


def require_cache_path(path: Path) -> None:
    if not is_cache_path(path):
        raise MpcacheError(f"{path} is not a cache (.zarr, .h5). Make one with `mpcache extract`.")


def named_after(source: Path, ending: str) -> Path:
    """Return a default output path in the current folder, named after the input."""
    source = Path(os.path.abspath(source))
    keeps_suffix = source.is_dir() and source.suffix.lower() != ".zarr"  # such as data.v2
    return Path((source.name if keeps_suffix else source.stem) + ending)


def beside(path: Path, purpose: str) -> Path:
    """Return a hidden path next to `path`. Both are on one file system, so renames are atomic."""
    path = path.resolve()
    return path.with_name(f".{path.name}.{purpose}")


def sync(path: Path) -> None:
    """Force a file's contents, or a folder's list of names, onto the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder, and journals its names anyway.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    for entry in [*path.rglob("*"), path]:
        sync(entry)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def publish(finished: Path, path: Path) -> None:
    """Move a finished file or folder to `path`. It must have been written in a `scratch_beside`."""
    path = path.resolve()
    sync_tree(finished)
    replaced = beside(path, "replaced")
    with ctrl_c_deferred():
        if path.is_dir():  # a rename cannot replace a folder
            remove(replaced)
            path.rename(replaced)
        finished.replace(path)
        sync(path.parent)
        if replaced.exists():  # if a kill left it half removed here, `sole_writer` would restore it
            replaced.rename(finished)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the name of `path`, in a folder next to it that is removed afterwards."""
    folder = beside(path, "partial")
    remove(folder)  # left by a killed process
    folder.mkdir(parents=True)
    try:
        yield folder / path.name
    finally:
        remove(folder)


def write_whole(path: Path, content: bytes) -> None:
    with scratch_beside(path) as scratch:
        scratch.write_bytes(content)
        publish(scratch, path)


def discard(path: Path) -> None:
    """Remove a folder in one step, so that a kill cannot leave half of it."""
    if path.exists():
        with scratch_beside(path) as scratch:
            path.resolve().rename(scratch)


@contextmanager
def sole_writer(path: Path, name: Path | None = None) -> Iterator[None]:
    """Lock `path` and refuse a second writer. The system releases the lock if its process dies."""
    import filelock  # it imports asyncio, which --help does without

    refuse_address(path)
    with suppress(FileNotFoundError):
        path.stat()  # for a link to itself, this gives a clearer error than `resolve`
    lock = filelock.FileLock(beside(path, "lock"), blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise MpcacheError(
            f"Another mpcache process is writing {name or path}. Wait for it, or choose another output "
            "with -o."
        ) from None
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        log.warning(
            "%s has no file locks to keep a second writer out. Run only one command on it at a time.", path
        )
    try:
        replaced = beside(path, "replaced")
        if not path.exists() and replaced.exists():  # killed between the renames of `publish`
            replaced.rename(path.resolve())
        yield
    finally:
        # This is safe while the lock is held: filelock tries again if it has locked a file that is gone.
        with suppress(OSError):  # Windows keeps an open file, and removes it on release
            os.unlink(lock.lock_file)
        lock.release()


def is_vacant(path: Path) -> bool:
    """Whether `path` is missing or an empty folder."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def require_free_space(path: Path, needed: int, remedy: str) -> None:
    free = shutil.disk_usage(path.resolve().parent).free
    if needed > free:
        raise MpcacheError(
            f"Not enough free space for {path}: it needs {size_text(needed)} and the disk has "
            f"{size_text(free)}. {remedy}"
        )


def size_on_disk(path: Path) -> int:
    """Count the bytes in use, leaving out the holes of sparse files where the system reports them."""
    statuses = (entry.stat() for entry in [path, *path.rglob("*")] if entry.is_file())
    return sum(min(s.st_size, 512 * getattr(s, "st_blocks", s.st_size)) for s in statuses)


def size_text(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
