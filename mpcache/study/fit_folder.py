"""The folder of `fit`: what it remembers, what it may delete, and the models that it has superseded."""

import re
import shutil
from itertools import count
from pathlib import Path

import numpy as np

from mpcache.data.dataset import Dataset, short_hashes
from mpcache.errors import MpcacheError, shortlist
from mpcache.report.documents import versioned_json
from mpcache.runs.run import FIT_RECORD, FIT_RUNS, OUTCOMES, REPORT_FILES, RUN, Run, shipped_run
from mpcache.runtime import files
from mpcache.runtime.outputs import FolderKind, Output, Receipt, file_digest, json_record
from mpcache.runtime.progress import log
from mpcache.specs import Json
from mpcache.study.folder import StudyFolder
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
    r"(linear|mp|ridge)(-(lora|psrp|ssf|bias))?(-block[\d+]+)?(-from\d+)?(-\d+epochs)?(\.\d+)?"
)


class FitFolder(StudyFolder):
    def __init__(self, path: Path, force: bool) -> None:
        super().__init__(path, FIT, force)
        self.keeps_runs = True  # those that are out of date are cleared away before the study starts

    @property
    def record(self) -> Json:
        return json_record(self.path / FIT_RECORD, ()) or {}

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
                f"{self.path} holds a fit on other images. Choose another output with -o, or "
                f"replace it with --force."
            )

    def clear_unless(self, inputs: str) -> None:
        """If the data or the settings have changed, keep the shipped model and delete the candidates."""
        if self.record.get("inputs") == inputs:
            return
        kept = self._keep_model()
        for path in self._candidates():
            if RUN.users_work(path) != []:
                continue
            if Receipt.read(path) is None:  # it is from an earlier release, so an edit would not show
                kept = kept or self._new_previous()
                if not (kept / FIT_RUNS / path.name).exists():
                    (kept / FIT_RUNS).mkdir(parents=True, exist_ok=True)
                    path.rename(kept / FIT_RUNS / path.name)
            files.discard(path)
        for path in filter(is_only_checkpoints, list((self.path / FIT_RUNS).glob("*.unfinished"))):
            files.discard(path)
        self.remember(inputs=inputs)

    def output(self, name: str) -> Output:
        """A run that someone has edited is theirs, so its candidate gets another name, such as mp.2."""
        paths = (self.path / FIT_RUNS / (f"{name}.{number}" if number > 1 else name) for number in count(1))
        return Output(
            next(path for path in paths if files.is_vacant(path) or RUN.users_work(path) == []), RUN, True
        )

    def supersede(self, winner: Run) -> Path | None:
        """Keep the model that is there, unless the winner's is the same. Return the folder that has it."""
        is_same = self.record.get("shipped") == winner.path.name and not self._edited_files()
        return None if is_same else self._keep_model()

    def ship(self, winner: Run, contents: dict[str, bytes | Path]) -> None:
        self._write(contents)
        self.remember(shipped=winner.path.name)

    def _candidates(self) -> list[Path]:
        paths = sorted((self.path / FIT_RUNS).glob(f"*/{OUTCOMES}"))
        return [path.parent for path in paths if CANDIDATE_NAME.fullmatch(path.parent.name)]

    def _keep_model(self) -> Path | None:
        """Copy the model, its run and its report into previous/N, unless the latest there
        is that very copy.
        """
        names = [name for name in self.kind.names if (self.path / name).is_file()]
        if not names:
            return None
        for latest in self._previous()[-1:]:
            copies = [latest / name for name in names]
            if all(
                copy.is_file() and file_digest(copy) == file_digest(self.path / copy.name) for copy in copies
            ):
                return latest
        kept = self._new_previous()
        run = _shipped(self.path)
        with files.scratch_beside(kept) as scratch:
            scratch.mkdir()
            for name in names:
                shutil.copyfile(self.path / name, scratch / name)
            if run:
                shutil.copytree(run, scratch / FIT_RUNS / run.name, symlinks=True)
                (scratch / FIT_RECORD).write_bytes(versioned_json({"shipped": run.name}))
            files.publish(scratch, kept)
        if run:
            self.remember(shipped=f"{PREVIOUS}/{kept.name}/{FIT_RUNS}/{run.name}")
        log.info("The earlier model, its run and its report are kept in %s.", kept)
        return kept

    def _previous(self) -> list[Path]:
        paths = [path for path in (self.path / PREVIOUS).glob("*") if path.name.isdecimal()]
        return sorted(paths, key=lambda path: int(path.name))

    def _new_previous(self) -> Path:
        return self.path / PREVIOUS / str(max((int(path.name) for path in self._previous()), default=0) + 1)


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
    if moved := [
        name for name, old in zip(classes, earlier.classes, strict=False) if name != old and name not in added
    ]:
        changes.append(f"has {shortlist(moved)} in another order")
    return [
        f"The classes differ from those of the model in {previous}: the new one {' and '.join(changes)}. "
        "A server that picks outputs by their index must read the new list."
    ]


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
