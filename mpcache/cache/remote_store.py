"""A Zarr cache in an object store, read and written through a local folder whose chunks are fetched on use.

The manifest names each object with its checksum, and one conditional put replaces it. So it alone says
what the cache is. An object that a manifest names is never overwritten: its new content waits under STAGED,
where readers find it too, until a newer manifest has been put. A writer's unfinished work is the manifest's
draft, which readers ignore.
"""

import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from mpcache.cache.bucket import LOCK, Bucket, Lease
from mpcache.cache.catalog import FORMAT_VERSION
from mpcache.cache.layout import BASIS_GROUPS, BLOCK_GROUPS, CHECKSUMS, LAST, feature_arrays
from mpcache.cache.mirror import Mirror
from mpcache.cache.store import GROUPS, Each
from mpcache.cache.zarr_store import MANIFEST, METADATA, STAGED, ZarrStore
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime import files
from mpcache.runtime.outputs import file_digest
from mpcache.runtime.progress import log, progress
from mpcache.specs import require_readable_version

TRANSFERS = 8
ROW_ARRAYS = "|".join((CHECKSUMS, *feature_arrays(LAST), *BLOCK_GROUPS))
CHUNK = re.compile(rf"({ROW_ARRAYS})(/\d+)?/c([./]\d+)*")
OWN_FILE = re.compile(rf"zarr\.json|({ROW_ARRAYS}|{'|'.join(GROUPS + BASIS_GROUPS)})(/\w[\w.]*)+")


class Entry(NamedTuple):
    digest: str
    size: int


Listing = dict[str, Entry]


class Manifest(NamedTuple):
    files: Listing
    draft: Listing | None = None
    removed: tuple[str, ...] = ()  # names that were in use, and are to be deleted unless they still are
    replaces: bool = False  # whether the draft was begun with --force, in place of the files
    tag: str | None = None  # the store's, for the conditional put

    @classmethod
    def read(cls, bucket: Bucket) -> Self:
        found = bucket.read(MANIFEST)
        if found is None:
            return cls(_copied_cache(bucket))
        try:
            stored = json.loads(found.content)
            require_readable_version(bucket.address, stored["format_version"], FORMAT_VERSION)
            draft = None if stored["draft"] is None else _checked(stored["draft"])
            removed = tuple(filter(OWN_FILE.fullmatch, stored["removed"]))
            return cls(_checked(stored["files"]), draft, removed, bool(stored["replaces"]), found.tag)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise MpcacheError(
                f"{bucket.address}/{MANIFEST} is damaged. Delete it, and run `mpcache verify` on the cache."
            ) from None

    @property
    def latest(self) -> Listing:
        return self.files if self.draft is None else self.draft

    def followed_by(self, listing: Listing, is_finished: bool, replaces: bool = False) -> "Manifest":
        pending = self.removed if self.draft is not None else ()
        removed = tuple(sorted({*self.files, *self.latest, *pending} - listing.keys()))
        if is_finished:
            return Manifest(listing, None, removed)
        return Manifest(self.files, listing, removed, bool(self.files) and (replaces or self.replaces))

    def encode(self) -> bytes:
        stored = {
            "files": self.files,
            "draft": self.draft,
            "removed": self.removed,
            "replaces": self.replaces,
        }
        return json.dumps({"format_version": FORMAT_VERSION} | stored).encode()


def _checked(stored: dict[str, Any]) -> Listing:
    """Names and digests become local paths, so none may lead elsewhere."""
    listing = {name: Entry(digest, int(size)) for name, (digest, size) in stored.items()}
    if not all(OWN_FILE.fullmatch(name) and entry.digest.isalnum() for name, entry in listing.items()):
        raise ValueError
    return listing


def _copied_cache(bucket: Bucket) -> Listing:
    """A cache that another tool has uploaded has no manifest, so the store's tags stand in for checksums."""
    objects = bucket.listing()
    if METADATA not in objects and objects.keys() - {LOCK}:
        raise MpcacheError(f"{bucket.address} exists, but is not an mpcache cache. Give another name.")
    names = filter(OWN_FILE.fullmatch, objects)
    return {name: Entry(_tag_digest(name, objects[name]["e_tag"]), objects[name]["size"]) for name in names}


def _tag_digest(name: str, tag: str) -> str:
    bare = tag.strip('"')
    return hashlib.sha256(f"{name} {bare}".encode()).hexdigest()


class RemoteStore(ZarrStore):
    chunks_in_a_round = 16

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._bucket = Bucket(path)
        self._mirror = Mirror()
        self._fetching = threading.RLock()
        self._lease: Lease | None = None
        self._is_replaced = False
        self._manifest = Manifest.read(self._bucket)
        self.local = self._mirror.private / path.name
        self._open(self._manifest.files)

    @contextmanager
    def writing(self, force: bool = False) -> Iterator[None]:
        """Work in a folder that outlives a kill, and publish the result if the block ends well."""
        key = hashlib.sha256(f"{self._bucket.endpoint} {self.path}".encode()).hexdigest()[:32]
        self.local = self._mirror.root / "unfinished" / key / self.path.name
        self.local.parent.mkdir(parents=True, exist_ok=True)
        self._lease = Lease(self._bucket, files.beside(self.local, "lease"))
        with files.sole_writer(self.local, self.path), self._lease:
            self._manifest = Manifest.read(self._bucket)
            if self._manifest.replaces and not force:  # this command means the cache that readers see
                log.warning("A stopped `extract --force` of %s is given up.", self.path)
                self._put(self._manifest.followed_by(self._manifest.files, is_finished=True))
            self._settle()
            self._listing = dict(self._manifest.latest)
            if not (self.local.exists() and self._base.exists() and self._base.read_text() == self._version):
                self._open(self._manifest.latest)
                self._base.write_text(self._version)
            yield
            self._save([self._upload_changes()], is_finished=True)
            self._settle()
            self.delete()
        self._mirror.make_room(0, {entry.digest for entry in self._manifest.files.values()})

    def share(self, each: Each) -> None:
        changes = each(self._upload_changes)
        manifest = each(lambda: self._save(changes, is_finished=False) if self._lease else None)[0]
        if not self._lease:
            self._manifest = manifest
            self._open(manifest.latest)

    def fetch(self, paths: Iterable[Path]) -> None:
        with self._fetching:
            names = [self._name(path) for path in paths if not path.exists()]
            if broken := self._fetch([name for name in names if name in self._listing]):
                raise MpcacheError(
                    f"{self.path} is damaged: {shortlist(broken, 3)} changed or went missing in the store. "
                    f"Run `mpcache verify --repair {self.path}`."
                )

    def fetch_to_change(self, path: Path) -> None:
        with self._fetching:
            self.fetch([path])
            self._mirror.detach(path)

    def file_size(self, path: Path) -> int:
        entry = self._listing.get(self._name(path))
        return entry.size if entry and not path.exists() else super().file_size(path)

    def size(self) -> int:
        return sum(self.file_size(self.local / name) for name in {*self._listing, *self._local_names()})

    def read_array(self, name: str, rows: slice) -> np.ndarray:
        if CHUNK.fullmatch(f"{name}/c"):  # another tool has compressed it
            self.fetch(self.local / other for other in self._listing if other.startswith(f"{name}/"))
        return super().read_array(name, rows)

    def reread(self) -> list[str]:
        self._open(self._listing)
        broken = self._fetch(list(self._listing), afresh=True)
        for name in broken:
            digest = self._listing.pop(name).digest
            if self._lease and self._mirror.has(digest):  # a repair will upload the mirror's copy
                self._mirror.link(digest, self.local / name)
        return [f"the object {name} is changed or missing" for name in broken]

    def revision(self) -> None:
        """The local folder never changes under a reader. `_fetch` notices an update in the store."""

    def is_mid_update(self) -> bool:
        is_first_draft = self._manifest.draft is not None and not self._manifest.files
        return super().is_mid_update() or (is_first_draft and not self._lease)

    def rewrite_with(self, other: Path) -> None:
        self._forget()
        self.replace_with(other)

    def delete(self) -> None:
        self._is_replaced = True
        self._forget()
        super().delete()

    @property
    def _base(self) -> Path:
        """A note of the listing on which the local folder builds. Without it, no later writer trusts that."""
        return files.beside(self.local, "base")

    @property
    def _version(self) -> str:
        return hashlib.sha256(json.dumps(self._listing, sort_keys=True).encode()).hexdigest()

    def _forget(self) -> None:
        self._base.unlink(missing_ok=True)
        self._listing = {}

    def _name(self, path: Path) -> str:
        return path.relative_to(self.local).as_posix()

    def _local_names(self) -> list[str]:
        names = (self._name(path) for path in self.local.rglob("*") if path.is_file())
        return list(filter(OWN_FILE.fullmatch, names))

    def _open(self, listing: Listing) -> None:
        """Start the local folder afresh, with all but the chunks."""
        self._forget()
        files.remove(self.local)
        self._listing = dict(listing)
        if listing and (METADATA not in listing or self._fetch([METADATA])):
            raise MpcacheError(
                f"{self.path}/{METADATA} has changed or is missing. Restore it or, if you meant to change "
                f"it, delete {self.path}/{MANIFEST}."
            )
        tables = [name for name in listing if not CHUNK.fullmatch(name)]
        broken = self._fetch(tables) if self._is_cache() else []
        if broken:
            log.warning("In %s, %s changed or went missing.", self.path, shortlist(broken, 3))
        for name in broken if self._lease else ():  # so that it is uploaded if it is written again
            del self._listing[name]

    def _fetch(self, names: list[str], afresh: bool = False) -> list[str]:
        """Put these files into the local folder, and return those that the store does not have intact."""
        listing = self._listing
        absent = [name for name in names if not self._mirror.has(listing[name].digest)]
        if absent:
            needed = sum(listing[name].size for name in absent)
            self._mirror.make_room(needed, {entry.digest for entry in listing.values()})
        wanted = names if afresh else absent
        arrived = _transfer("Downloading", self._download, wanted)
        broken = [name for name, is_intact in zip(wanted, arrived, strict=True) if not is_intact]
        if broken and Manifest.read(self._bucket).files != self._manifest.files:
            raise MpcacheError(f"{self.path} was updated while it was being read. Run this command again.")
        for name in set(names) - set(broken):
            self._mirror.link(listing[name].digest, self.local / name)
        return broken

    def _download(self, name: str) -> bool:
        digest = self._listing[name].digest
        scratch = self._mirror.scratch()
        try:
            for key in (name, f"{STAGED}/{digest}", name):  # a writer may move it between the first two
                found = self._bucket.download(key, scratch)
                if found and digest in (found[0], _tag_digest(name, found[1])):
                    self._mirror.add(digest, scratch)
                    return True
            return False
        finally:
            scratch.unlink(missing_ok=True)

    def _upload_changes(self) -> Listing:
        def is_changed(name: str) -> bool:
            entry = self._listing.get(name)
            return not (entry and self._mirror.is_link(entry.digest, self.local / name))

        names = list(filter(is_changed, self._local_names()))
        if names and self._lease:
            self._lease.renew()
        if names and self._lease and self._manifest.tag is None:  # so that the objects are known to be ours
            self._put(self._manifest)
        entries = zip(names, _transfer("Uploading", self._upload, names), strict=True)
        return {name: entry for name, entry in entries if entry != self._listing.get(name)}

    def _upload(self, name: str) -> Entry:
        file = self.local / name
        entry = Entry(file_digest(file), file.stat().st_size)
        if entry != self._listing.get(name):
            is_in_use = name in self._manifest.files or name in self._manifest.latest
            # A writer that has lost its lease has an old manifest, so the store must confirm that too.
            if is_in_use or not self._bucket.upload(name, file, may_replace=False):
                self._bucket.upload(f"{STAGED}/{entry.digest}", file, may_replace=True)
        self._mirror.add(entry.digest, file)
        return entry

    def _save(self, changes: list[Listing], is_finished: bool) -> Manifest:
        """Record the objects that each rank has uploaded. The first rank's are its own."""
        present = set(self._local_names())
        listing = {
            name: entry for name, entry in self._listing.items() if name in present or CHUNK.fullmatch(name)
        }
        for of_rank in changes:
            listing |= of_rank
        for name in (name for of_rank in changes[1:] for name in of_rank):
            (self.local / name).unlink(missing_ok=True)
        if listing != self._manifest.latest or (is_finished and self._manifest.draft is not None):
            self._put(self._manifest.followed_by(listing, is_finished, self._is_replaced))
        self._listing = dict(listing)
        self._base.write_text(self._version)
        return self._manifest

    def _put(self, manifest: Manifest) -> None:
        assert self._lease
        self._lease.renew()
        tag = self._bucket.swap(MANIFEST, manifest.encode(), self._manifest.tag)
        if tag is None:
            raise MpcacheError(f"Another process has changed {self.path}. Run the same command again.")
        self._manifest = manifest._replace(tag=tag)

    def _settle(self) -> None:
        """Move the cache's staged objects to their names, and delete what is unused. This can be repeated."""
        assert self._lease
        self._lease.renew()
        manifest = self._manifest
        staged = {name.removeprefix(f"{STAGED}/") for name in self._bucket.listing(STAGED)}

        def move(name: str) -> None:
            self._bucket.copy(f"{STAGED}/{manifest.files[name].digest}", name)

        _transfer(
            "Publishing", move, [name for name, entry in manifest.files.items() if entry.digest in staged]
        )
        staged -= {entry.digest for entry in (manifest.draft or {}).values()}
        unused = set(manifest.removed) - manifest.files.keys() - manifest.latest.keys()
        self._lease.renew()
        self._bucket.delete([*unused, *(f"{STAGED}/{digest}" for digest in staged)])


def _transfer(label: str, step: Callable[[str], Any], names: list[str]) -> list[Any]:
    results = []
    if names:
        with ThreadPoolExecutor(TRANSFERS) as pool, progress(label, len(names), "objects") as advance:
            for result in pool.map(step, names):
                results.append(result)
                advance(1)
    return results
