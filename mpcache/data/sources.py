"""Reading a dataset from any of the layouts that mpcache knows."""

from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data.columns import Columns
from mpcache.data.dataset import Dataset
from mpcache.data.folders import read_folders
from mpcache.data.labels import unify_labels
from mpcache.data.published import read_published
from mpcache.data.tables import read_table
from mpcache.errors import MpcacheError
from mpcache.tasks import TASKS


def read_dataset(source: Path, config: SourceConfig) -> Dataset:
    if not source.exists():
        raise MpcacheError(f"{source} does not exist. Give a folder of images or a label table.")
    if config.label_separator is not None and (config.task != "multilabel" or not config.label_separator):
        raise MpcacheError("--label-separator needs --task multilabel, and cannot be empty.")
    if config.decimal_mark is not None and config.task != "regression":
        raise MpcacheError("--decimal-mark is for the numbers of --task regression.")
    if source.is_dir():
        if not TASKS[config.task].has_one_label:
            raise MpcacheError(f"{source} is a folder, and {config.task} targets need a label table.")
        if config.root is not None or Columns.of(config) != Columns():
            raise MpcacheError(f"{source} is a folder; --root and --*-column are for label tables.")
        dataset = read_published(source.resolve()) or read_folders(source.resolve())
    else:
        root = config.root or source.parent
        if not root.is_dir():
            raise MpcacheError(f"--root {root} is not a folder.")
        dataset = read_table(source, root.resolve(), config)
    unify_labels(dataset, source, config.label_case)
    return dataset
