"""The folder of a study. Its runs are saved one by one, and its report is written in place at the end."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from mpcache.errors import MpcacheError, shortlist
from mpcache.report.documents import require_known_format
from mpcache.runs.run import RUN
from mpcache.runtime import files
from mpcache.runtime.host import ctrl_c_deferred
from mpcache.runtime.outputs import (
    RECEIPT,
    FolderKind,
    Output,
    Receipt,
    file_digest,
    json_record,
    refuse_to_delete,
)
from mpcache.specs import RUN_RECORD


class StudyFolder:
    def __init__(self, path: Path, kind: FolderKind, force: bool) -> None:
        self.path = path
        self.kind = kind
        self.force = force
        self.receipt = Receipt(kind.noun)
        self.keeps_runs = not force

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Lock the folder, and take it if it is new or of this kind."""
        with files.sole_writer(self.path):
            existed = self.path.exists()
            if files.is_vacant(self.path):
                self.receipt.write(self.path)
            receipt = self.kind.receipt(self.path)
            if receipt is None:
                raise Output(self.path, self.kind, self.force).not_ours()
            record = self.path / self.kind.record
            require_known_format(record, json_record(record, ()) or {})
            self.receipt = receipt
            try:
                yield self
            finally:
                if os.listdir(self.path) == [RECEIPT]:  # it was refused before its first run
                    files.remove(self.path / RECEIPT if existed else self.path)

    def begin(self, names: list[str], command: str) -> None:
        """Refuse to lose an edited report, or that of other runs. A `command` with --force may be resumed."""
        self._refuse_edited_report()
        others = sorted({record.parent.name for record in self.path.glob(f"[!.]*/{RUN_RECORD}")} - set(names))
        if others and not self.force:
            raise MpcacheError(
                f"{self.path} holds {self.kind.noun} with other runs: {shortlist(others, 3)}. "
                f"Choose another output "
                "with -o, or replace its report with --force."
            )
        self.keeps_runs = not self.force or self.receipt.unfinished == command
        self.receipt.unfinished = command if self.force else None

    def output(self, name: str) -> Output:
        return Output(self.path / name, RUN, self.force)

    def note_progress(self) -> None:
        self.receipt.write(self.path)

    def finish(self, contents: dict[str, bytes | Path]) -> None:
        self._refuse_edited_report()
        self._write(contents)

    def _write(self, contents: dict[str, bytes | Path]) -> None:
        """Put these files, or finished scratch files, in place. A kill leaves none that looks edited."""
        digests = {
            name: file_digest(content) if isinstance(content, Path) else hashlib.sha256(content).hexdigest()
            for name, content in contents.items()
        }
        with ctrl_c_deferred():
            for name, digest in digests.items():
                self.receipt.digests.setdefault(name, []).append(digest)
            self.receipt.write(self.path)
            for name, content in contents.items():
                if isinstance(content, Path):
                    files.publish(content, self.path / name)
                else:
                    files.write_whole(self.path / name, content)
            for name in self.receipt.digests.keys() - digests.keys():
                files.remove(self.path / name)
            self.receipt = Receipt(self.kind.noun, {name: [digest] for name, digest in digests.items()})
            self.receipt.write(self.path)

    def _edited_files(self) -> list[str]:
        """Those of the report's files that someone has changed, or has put there."""
        added = [
            name
            for name in self.kind.names
            if name not in self.receipt.digests and (self.path / name).exists()
        ]
        return added + self.receipt.edited(self.path)

    def _refuse_edited_report(self) -> None:
        refuse_to_delete(self.path, [f"changes to {name}" for name in self._edited_files()], "a new report")
