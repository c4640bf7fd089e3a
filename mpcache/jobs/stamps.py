"""Hashes that change with a job's files, taken without reading them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from mpcache.cache.formats import is_cache_path, store_at
from mpcache.data.formats import UnreadableImageError
from mpcache.data.image_files import checked_status
from mpcache.jobs.arguments import Arguments
from mpcache.specs import to_json


def stamp(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())


def weights_stamp(arguments: Arguments) -> str:
    places = map(Path, arguments.among(("backbone", "weights", "init")).values())
    return _files_stamp(path for place in places for path in (place, *sorted(place.glob("*"))))


def data_stamp(arguments: Arguments) -> str:
    source, table = Path(arguments.get("source")), xxhash.xxh3_64()
    if is_cache_path(source):
        catalog = store_at(source).read_catalog()
        dataset, features = catalog.dataset, stamp(to_json(catalog.layout), to_json(catalog.views))
    else:
        dataset = arguments.source().read()
        features = _files_stamp(dataset.root / item.path for item in dataset.items)
    for item in dataset.items:
        table.update(ascii((item.path, item.label, item.split, item.group, item.content)).encode())
    return stamp(features, table.hexdigest())


def _files_stamp(paths: Iterable[Path]) -> str:
    running = xxhash.xxh3_64()
    for path in paths:
        with suppress(OSError, UnreadableImageError):
            status = checked_status(path)
            running.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
    return running.hexdigest()
