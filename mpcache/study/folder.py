"""The folder of a study. Its runs are saved one by one, and its report is written in place at the end.

That of `fit` also remembers its settings, clears away stale runs, and keeps the models that it supersedes.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from mpcache.data.dataset import Dataset, short_hashes
from mpcache.errors import MpcacheError, shortlist
from mpcache.report.documents import FORMAT_VERSION, versioned_json
from mpcache.runs.run import FIT_RECORD, FIT_RUNS, OUTCOMES, REPORT_FILES, RUN, Run, shipped_run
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
from mpcache.runtime.progress import log
from mpcache.specs import RUN_RECORD, Json, require_readable_version
from mpcache.training.checkpointer import is_only_checkpoints

MODEL = "model.onnx"
CACHE = "cache.zarr"
PREVIOUS = "previous"
FIT = FolderKind(
    "a fit",
    record=FIT_RECORD,
    keys=("format_version", "command"),
    names=(MODEL, f"{MODEL}.data", *REPORT_FILES),
)
# A run with any other name is the user's, even if it is a copy of one of ours.
CANDIDATE_NAME = re.compile(
    r"(linear|mp|ridge)(-(lora|psrp|ssf|bias))?(-block[\d+]+)?(-from\d+)?(-\d+epochs)?(-refit)?(\.\d+)?"
    r"|blend-[0-9a-f]{6}(\.\d+)?"
)


class StudyFolder:
    def __init__(self, path: Path, kind: FolderKind, force: bool) -> None:
        self.path = path
        self.kind = kind
        self.force = force
        self.receipt = Receipt(kind.noun)
        self.keeps_runs = True  # whether a finished run with the same inputs is used again

    @property
    def record(self) -> Json:
        return json_record(self.path / self.kind.record, ()) or {}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder, and take it if it is new or of this kind."""
        with files.sole_writer(self.path):
            existed = self.path.exists()
            if files.is_vacant(self.path):
                self.receipt.write(self.path)
            receipt = self.kind.receipt(self.path)
            if receipt is None:
                raise Output(self.path, self.kind, self.force).not_ours()
            version = self.record.get("format_version", 1)  # the first release wrote none
            require_readable_version(self.path / self.kind.record, version, FORMAT_VERSION)
            self.receipt = receipt
            try:
                yield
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
                "Choose another output with -o, or replace its report with --force."
            )
        self.keeps_runs = not self.force or self.receipt.unfinished == command
        self.receipt.unfinished = command if self.force else None

    def output(self, name: str) -> Output:
        return Output(self.path / name, RUN, self.force)

    def finish(self, contents: Mapping[str, bytes | Path]) -> None:
        self._refuse_edited_report()
        self._write(contents)

    def _write(self, contents: Mapping[str, bytes | Path]) -> None:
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
        present = [name for name in self.kind.names if (self.path / name).exists()]
        added = [name for name in present if name not in self.receipt.digests]
        return added + self.receipt.edited(self.path)

    def _refuse_edited_report(self) -> None:
        changes = [f"changes to {name}" for name in self._edited_files()]
        refuse_to_delete(self.path, changes, "a new report")


class FitFolder(StudyFolder):
    def remember(self, **entries: object) -> None:
        """Change these entries of the record. None removes one."""
        record = {"command": "mpcache fit"} | self.record | entries
        kept = {name: value for name, value in record.items() if value is not None}
        files.write_whole(self.path / FIT_RECORD, versioned_json(kept))

    def start_afresh(self, command: str) -> None:
        """Put every finished run out of date, once for each `command` with --force."""
        if self.receipt.unfinished != command:
            self.remember(inputs=None)
            self.receipt.unfinished = command
            self.receipt.write(self.path)

    def refuse_unrelated(self, dataset: Dataset) -> None:
        run = next(filter(None, map(_load, self._candidates())), None)
        hashes = short_hashes(item.content for item in dataset.items)
        if run and not self.force and not np.isin(hashes, run.trained_on).any():
            raise MpcacheError(
                f"{self.path} holds a fit on other images. "
                "Choose another output with -o, or replace it with --force."
            )

    def clear_unless(self, inputs: str) -> None:
        """If the data or the settings have changed, keep the shipped model and delete the candidates."""
        if self.record.get("inputs") == inputs:
            return
        kept = self._keep_model()
        for path in filter(_is_replaceable, self._candidates()):
            if Receipt.read(path) is None:  # it is from an earlier release, so an edit would not show
                kept = kept or self._new_previous()
                if not (kept / FIT_RUNS / path.name).exists():
                    (kept / FIT_RUNS).mkdir(parents=True, exist_ok=True)
                    path.rename(kept / FIT_RUNS / path.name)
            files.discard(path)
        for path in sorted((self.path / FIT_RUNS).glob("*.unfinished")):
            if CANDIDATE_NAME.fullmatch(path.stem) and is_only_checkpoints(path):
                files.discard(path)
        self.remember(inputs=inputs)

    def output(self, name: str) -> Output:
        """If the user has made or edited a run of this name, the candidate gets another, such as mp.2."""
        paths = (self.path / FIT_RUNS / (f"{name}.{number}" if number > 1 else name) for number in count(1))
        free = next(path for path in paths if files.is_vacant(path) or _is_replaceable(path))
        return Output(free, RUN, force=True)

    def supersede(self, winner: Run, form: str) -> Path | None:
        """Keep the model that is there, unless it is this run in this `form`. Return where it is kept."""
        is_same = (self.record.get("shipped"), self.record.get("form")) == (winner.path.name, form)
        return None if is_same and not self._edited_files() else self._keep_model()

    def ship(self, winner: Run, form: str, contents: Mapping[str, bytes | Path]) -> None:
        with ctrl_c_deferred():  # the record must name the run of the model that is there
            self._write(contents)
            self.remember(shipped=winner.path.name, form=form)

    def _candidates(self) -> list[Path]:
        paths = sorted((self.path / FIT_RUNS).glob(f"*/{OUTCOMES}"))
        return [path.parent for path in paths if CANDIDATE_NAME.fullmatch(path.parent.name)]

    def _keep_model(self) -> Path | None:
        """Copy the model, its run and its report into previous/N, unless the latest there is that copy."""
        names = [name for name in self.kind.names if (self.path / name).is_file()]
        if not names:
            return None
        run = _shipped(self.path)
        kept = self.path / PREVIOUS / str(self._latest_previous())
        if not all(_is_copy(kept / name, self.path / name) for name in names):
            kept = self._new_previous()
            with files.scratch_beside(kept) as scratch:
                scratch.mkdir()
                for name in names:
                    shutil.copyfile(self.path / name, scratch / name)
                if run:
                    shutil.copytree(run, scratch / FIT_RUNS / run.name, symlinks=True)
                    (scratch / FIT_RECORD).write_bytes(versioned_json({"shipped": run.name}))
                files.publish(scratch, kept)
            log.info("The earlier model, its run and its report are kept in %s.", kept)
        if run and (kept / FIT_RUNS / run.name).is_dir():
            self.remember(shipped=f"{PREVIOUS}/{kept.name}/{FIT_RUNS}/{run.name}")
        return kept

    def _latest_previous(self) -> int:
        names = [path.name for path in (self.path / PREVIOUS).glob("*")]
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def _new_previous(self) -> Path:
        return self.path / PREVIOUS / str(self._latest_previous() + 1)


def class_warnings(previous: Path | None, classes: list[str]) -> list[str]:
    """A server may pick outputs by their index, which a change of classes moves."""
    earlier = _load(previous) if previous else None
    if not earlier or earlier.classes == classes:
        return []
    changes = []
    if added := [name for name in classes if name not in earlier.classes]:
        changes.append(f"adds {shortlist(added)}")
    if removed := [name for name in earlier.classes if name not in classes]:
        changes.append(f"lacks {shortlist(removed)}")
    pairs = zip(classes, earlier.classes, strict=False)
    if moved := [name for name, old in pairs if name != old and name not in added]:
        changes.append(f"has {shortlist(moved)} in another order")
    return [
        f"The classes differ from those of the model in {previous}: the new one {' and '.join(changes)}. "
        "A server that picks outputs by their index must read the new list."
    ]


def _is_replaceable(run: Path) -> bool:
    """Whether a study wrote this run, and nobody has edited or moved it. `probe` saves no outcomes."""
    return not run.is_symlink() and (run / OUTCOMES).exists() and RUN.users_work(run) == []


def _is_copy(copy: Path, original: Path) -> bool:
    return copy.is_file() and file_digest(copy) == file_digest(original)


def _shipped(fit: Path) -> Path | None:
    try:
        path = shipped_run(fit)
    except MpcacheError:
        return None
    return path if path.is_dir() else None


def _load(path: Path) -> Run | None:
    try:
        return Run.load(path)
    except MpcacheError:
        return None
