"""Hashes that change with a job's files, taken without reading them."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from mpcache.cache.formats import store_at
from mpcache.config.jobs import ProbeConfig
from mpcache.data.formats import UnreadableImageError
from mpcache.data.samples import checked_status
from mpcache.data.sources import read_dataset
from mpcache.files import is_cache_path
from mpcache.specs import to_json
from mpcache.text.sources import read_texts


def hash_of(*facts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())


def weights_hash(config: ProbeConfig) -> str:
    places = [
        Path(config.requested[name]) for name in ("backbone", "weights", "init") if name in config.requested
    ]
    return _files_hash(path for place in places for path in (place, *sorted(place.glob("*"))))


def data_hash(config: ProbeConfig) -> str:
    source, table = config.source, xxhash.xxh3_64()
    if is_cache_path(source):
        catalog = store_at(source).read_catalog()
        dataset, features = catalog.dataset, hash_of(catalog.layout.as_json(), to_json(catalog.views))
    elif config.train.reads_text:
        dataset = read_texts(source, config.reading, config.text.text_column)
        features = ""  # the items have the texts' hashes
    else:
        dataset = read_dataset(source, config.reading)
        features = _files_hash(dataset.root / item.path for item in dataset.items)
    for item in dataset.items:
        table.update(ascii((item.path, item.label, item.split, item.group, item.content)).encode())
    return hash_of(features, table.hexdigest())


def _files_hash(paths: Iterable[Path]) -> str:
    running = xxhash.xxh3_64()
    for path in paths:
        with suppress(OSError, UnreadableImageError):
            status = checked_status(path)
            running.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
    return running.hexdigest()
