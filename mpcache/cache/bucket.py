"""The objects under one address in an S3 store, and the lease that keeps a second writer from them."""

import hashlib
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from mpcache.errors import MpcacheError, import_extra
from mpcache.runtime.progress import log

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
RETRIES = 5
LOCK = ".lock"
RENEWAL_SECONDS = 3.0
LEASE_SECONDS = 30.0


class Found(NamedTuple):
    content: bytes
    tag: str


class Bucket:
    """Its errors give only the server's code, since the server's text may quote the key."""

    def __init__(self, address: Path) -> None:
        self._obstore = import_extra("obstore", "s3", "A cache in an object store")
        self.address = address
        if not all(map(os.environ.get, KEYS)):  # the library would ask a cloud's metadata address for them
            raise MpcacheError(f"{address} needs credentials. Set {' and '.join(KEYS)}.")
        self.endpoint = next(filter(None, map(os.environ.get, ENDPOINTS)), "")
        # The library panics on these.
        if self.endpoint and not re.fullmatch(r"https?://[!-~]+", self.endpoint):
            raise MpcacheError("AWS_ENDPOINT_URL must start with https:// or http://, and have no space.")
        for name in (*KEYS, "AWS_SESSION_TOKEN", "AWS_REGION"):
            if not re.fullmatch("[!-~]*", os.environ.get(name, "")):
                raise MpcacheError(f"{name} holds a space, a line break or another stray character.")
        _, bucket, *prefix = address.parts
        if ".." in prefix or not str(address).isprintable():
            raise MpcacheError(f"{address} is no object's name. Leave out .. and control characters.")
        with self._requesting():
            self._store = self._obstore.store.S3Store(
                bucket,
                prefix="/".join(prefix),
                config={"endpoint": self.endpoint} if self.endpoint else {},
                # A chunk may take minutes on a slow line.
                client_options={"allow_http": self.endpoint.startswith("http://"), "timeout": "30min"},
                retry_config={"max_retries": RETRIES, "retry_timeout": timedelta(minutes=1)},
            )

    def read(self, name: str) -> Found | None:
        with self._requesting(), suppress(FileNotFoundError):
            response = self._store.get(name)
            tag = response.meta["e_tag"]
            return Found(bytes(response.bytes()), tag)
        return None

    def swap(self, name: str, content: bytes, tag: str | None) -> str | None:
        """Replace the object with this tag, or create it. Return its new tag, or None if it had changed."""
        errors = self._obstore.exceptions
        with self._requesting(), suppress(errors.AlreadyExistsError, errors.PreconditionError):
            return self._store.put(name, content, mode={"e_tag": tag} if tag else "create")["e_tag"]
        return None

    def download(self, name: str, file: Path) -> tuple[str, str] | None:
        """Return the object's SHA-256 and its tag, or None if it is missing."""
        with self._requesting():
            try:
                response = self._store.get(name)
            except FileNotFoundError:
                return None
            tag = response.meta["e_tag"]
            digest = hashlib.sha256()
            with file.open("wb") as output:
                for piece in response.stream():
                    digest.update(piece)
                    output.write(piece)
        return digest.hexdigest(), tag

    def upload(self, name: str, file: Path, may_replace: bool) -> bool:
        """Return whether it was stored. It goes in one piece, since stray parts would be paid for."""
        with self._requesting(), suppress(self._obstore.exceptions.AlreadyExistsError):
            self._store.put(name, file, mode="overwrite" if may_replace else "create", use_multipart=False)
            return True
        return False

    def listing(self, folder: str | None = None) -> dict[str, Any]:
        with self._requesting():
            return {entry["path"]: entry for page in self._store.list(folder) for entry in page}

    def copy(self, name: str, target: str) -> None:
        with self._requesting():
            self._store.copy(name, target)

    def delete(self, names: list[str]) -> None:
        with self._requesting():
            self._store.delete(names)

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        try:
            yield
        except (self._obstore.exceptions.BaseError, FileNotFoundError) as error:
            raise MpcacheError(f"{self.address}: {_cause(str(error))}") from None


def _cause(message: str) -> str:
    match = re.search(r"<Code>(\w+)</Code>", message) or re.search(r"status code: (\d+)", message)
    if not match:
        return (
            "the store does not answer. Check AWS_ENDPOINT_URL and AWS_REGION, and run the same command "
            "again; finished work is kept."
        )
    if match[1] == "NoSuchBucket":
        return "that bucket does not exist. Create it first."
    return f"the store refuses the request ({match[1]}). Check {', '.join(KEYS)}, AWS_REGION and your rights."


class Lease:
    """A lock that its holder renews. It is free once it is seen not to change, so no clock must be right.

    `note` is a file that only one process of this machine uses at a time. If the lock is the one that it
    names, its holder has died, and there is no need to wait.
    """

    def __init__(self, bucket: Bucket, note: Path) -> None:
        self._bucket = bucket
        self._note = note
        self._tag: str | None = None
        self._turn = threading.Lock()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> None:
        held = self._bucket.read(LOCK)
        is_ours = held and self._note.exists() and held.content[:32] == self._note.read_bytes()
        if held and not is_ours:
            log.info("%s is locked. Waiting to see whether its writer is alive.", self._bucket.address)
            self._outwait(held)
        if not is_ours:
            self._note.write_text(uuid.uuid4().hex)
        self._holder = self._note.read_bytes()
        self._tag = held.tag if held else None
        self.renew()
        self._renewer.start()

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(MpcacheError):  # it is lost already, or will run out
            self.renew()
            self._bucket.delete([LOCK])
            self._note.unlink()

    def renew(self) -> None:
        with self._turn:
            content = self._holder + uuid.uuid4().hex.encode()
            tag = self._bucket.swap(LOCK, content, self._tag)
            if tag is None:  # an earlier renewal may have arrived without its answer
                held = self._bucket.read(LOCK)
                is_ours = held and held.content.startswith(self._holder)
                tag = self._bucket.swap(LOCK, content, held.tag) if held and is_ours else None
            if tag is None:
                raise self._refusal()
            self._tag = tag

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with suppress(MpcacheError):  # the writer finds out when it next saves
                self.renew()

    def _outwait(self, held: Found) -> None:
        end = time.monotonic() + LEASE_SECONDS
        while time.monotonic() < end:
            time.sleep(RENEWAL_SECONDS / 2)
            if self._bucket.read(LOCK) != held:
                raise self._refusal()

    def _refusal(self) -> MpcacheError:
        return MpcacheError(
            f"Another mpcache process is writing {self._bucket.address}. Wait for it, or choose another "
            "output with -o."
        )
