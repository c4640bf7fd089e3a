"""One entry to every input layout."""

from dataclasses import dataclass, field
from pathlib import Path

from mpcache.choices import DECIMAL_MARKS
from mpcache.data.columns import Columns
from mpcache.data.dataset import Dataset
from mpcache.data.folders import read_folders
from mpcache.data.labels import unify_labels
from mpcache.data.published import read_published
from mpcache.data.tables import read_table
from mpcache.errors import MpcacheError, require_choice
from mpcache.specs import CLASSIFICATION, MULTILABEL, REGRESSION, TASKS


@dataclass(frozen=True, kw_only=True)
class Source:
    path: Path
    root: Path | None = None
    columns: Columns = field(default_factory=Columns)
    label_case: str = "error"
    task: str = CLASSIFICATION
    label_separator: str | None = None
    decimal_mark: str | None = None

    def read(self) -> Dataset:
        require_choice("task", self.task, TASKS)
        if self.label_separator is not None and (self.task != MULTILABEL or not self.label_separator):
            raise MpcacheError("--label-separator needs --task multilabel, and cannot be empty.")
        if self.decimal_mark is not None:
            require_choice("decimal mark", self.decimal_mark, DECIMAL_MARKS)
            if self.task != REGRESSION:
                raise MpcacheError("--decimal-mark is for the numbers of --task regression.")
        if not self.path.exists():
            raise MpcacheError(f"{self.path} does not exist. Give a folder of images or a label table.")
        if self.path.is_dir():
            if self.task != CLASSIFICATION:
                raise MpcacheError(f"{self.path} is a folder, and {self.task} targets need a label table.")
            if self.root is not None or self.columns != Columns():
                raise MpcacheError(f"{self.path} is a folder; --root and --*-column are for label tables.")
            dataset = read_published(self.path.resolve()) or read_folders(self.path.resolve())
        else:
            root = self.root or self.path.parent
            if not root.is_dir():
                raise MpcacheError(f"--root {root} is not a folder.")
            mark = DECIMAL_MARKS.get(self.decimal_mark or "")
            dataset = read_table(
                self.path, root.resolve(), self.columns, self.task, self.label_separator, mark
            )
        unify_labels(dataset, self.path, self.label_case)
        return dataset
