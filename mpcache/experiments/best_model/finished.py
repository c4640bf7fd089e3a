"""The candidates that `fit` has trained. Each is a run, saved with its outcomes for a later fit."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np

from mpcache import files
from mpcache.data.dataset import Dataset
from mpcache.errors import MpcacheError
from mpcache.evaluation.scored import Scored
from mpcache.overwriting import foreign_files
from mpcache.report.rows import squared_errors
from mpcache.runs.run import RUN_FILES, Run, require_room_for_run
from mpcache.training.checkpointer import is_only_checkpoints

OUTCOMES = "outcomes.npz"
CROSS_VALIDATED = "cross_validated"


@dataclass(eq=False)
class Finished:
    path: Path
    run: Run
    splits: dict[str, Scored]  # the test split is added only after the choice
    cross_validated: np.ndarray | None = (
        None  # the errors of the training images, each from another fold's model
    )

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def validation_errors(self) -> np.ndarray:
        return squared_errors(self.run, self.splits["val"])

    def save(self) -> None:
        arrays = {} if self.cross_validated is None else {CROSS_VALIDATED: self.cross_validated}
        for split, scored in self.splits.items():
            arrays |= {split: scored.outcomes, f"{split}_uncalibrated": scored.uncalibrated}
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        require_room_for_run(self.path, True, [OUTCOMES])
        self.run.save(self.path, {OUTCOMES: file.getvalue()})

    @classmethod
    def load(cls, path: Path, dataset: Dataset, inputs_hash: str) -> Self | None:
        """Return None for a run on other data or with other settings, or a damaged one."""
        try:
            run = Run.load(path)
            if run.training["settings"].get("inputs") != inputs_hash:
                return None
            with np.load(path / OUTCOMES, allow_pickle=False) as arrays:
                splits = {
                    split: Scored(
                        task=dataset.task,
                        targets=dataset.targets(dataset.split(split)),
                        outcomes=arrays[split],
                        uncalibrated=arrays[f"{split}_uncalibrated"],
                    )
                    for split in run.training["metrics"]
                }
                return cls(path, run, splits, arrays.get(CROSS_VALIDATED))
        except (BadZipFile, EOFError, FileNotFoundError, KeyError, MpcacheError, ValueError):
            return None


def finished_in(folder: Path, dataset: Dataset, inputs_hash: str | None) -> list[Finished]:
    """Load the candidates that have this hash. Delete the others, which show other data or settings."""
    paths = sorted(folder.glob("[!.]*"))
    found = [one for path in paths if inputs_hash and (one := Finished.load(path, dataset, inputs_hash))]
    for path in set(paths) - {one.path for one in found}:
        is_candidate = (path / OUTCOMES).exists() and not foreign_files(
            path, (*RUN_FILES, OUTCOMES).__contains__
        )
        if is_candidate or (is_only_checkpoints(path) and not found):
            files.remove(path)
    return found
