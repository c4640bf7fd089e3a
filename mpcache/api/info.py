"""What a cache, a run or an ONNX file holds."""

from dataclasses import asdict
from pathlib import Path

from mpcache.cache.reader import store_at
from mpcache.cache.rows import RowFiles
from mpcache.data.checks import dataset_warnings
from mpcache.errors import MpcacheError
from mpcache.runs.run import Run, is_run, unfinished_folder
from mpcache.runtime.files import StrPath, is_cache_path, size_on_disk
from mpcache.runtime.isolation import isolated
from mpcache.runtime.paths import as_path
from mpcache.specs import RUN_RECORD, Json, to_json


@isolated
def info(path: StrPath) -> Json:
    """Describe a cache, a run or an ONNX file. `kind` says which it is."""
    path = as_path(path)
    if is_run(path) or unfinished_folder(path).is_dir():
        facts = _run_facts(path)
    elif not path.exists():
        raise MpcacheError(f"{path} does not exist.")
    elif is_cache_path(path):
        facts = _cache_facts(path)
    elif path.suffix.lower() == ".onnx":
        facts = _onnx_facts(path)
    else:
        raise MpcacheError(
            f"{path} is not a cache (.zarr, .h5), a run (a folder with {RUN_RECORD}) or an .onnx file."
        )
    return {"path": str(path), **facts}


def _cache_facts(path: Path) -> Json:
    store = store_at(path)
    catalog = store.read_catalog()
    dataset = catalog.dataset
    used = catalog.used_rows()
    return {
        "kind": "cache",
        "bytes": store.size(),
        "task": dataset.task.name,
        "complete": not (used & ~RowFiles(store, catalog).written()).any(),
        "images": len(dataset.everything),
        "labelled": len(dataset.labelled),
        "unlabelled": len(dataset.unlabelled),
        "splits": dataset.split_sizes,
        "classes": dataset.classes,
        "root": str(dataset.root),
        **catalog.layout.as_json(),
        "blocks": catalog.layout.block_numbers,
        "views": catalog.views.count,
        "samples": catalog.stored_images,
        "rows": len(used),
        "unused_rows": int((~used).sum()),
        "skipped": [skip._asdict() for skip in dataset.skipped],
        "warnings": dataset_warnings(dataset),
    }


def _run_facts(path: Path) -> Json:
    run = Run.load(path)
    return {
        "kind": "run",
        "bytes": size_on_disk(path),
        "task": run.task.name,
        "head": run.head,
        "tuning": run.tuning,
        "blocks": run.blocks,
        "from_block": run.from_block,
        "classes": run.classes,
        "backbone": to_json(run.backbone),
        **asdict(run.record),
        **({"input": "text"} if run.tokenizer else {}),
    }


def _onnx_facts(path: Path) -> Json:
    from mpcache.export.metadata import external_data_path
    from mpcache.export.runtime import Session

    model = Session(path, "cpu")
    metadata = model.metadata
    return {
        "kind": "onnx",
        "task": metadata.task.name,
        "head": metadata.head,
        "tuning": metadata.tuning,
        "classes": metadata.classes,
        "backbone": to_json(metadata.backbone),
        "inputs": model.inputs,
        "bytes": size_on_disk(path) + size_on_disk(external_data_path(path)),
    }
